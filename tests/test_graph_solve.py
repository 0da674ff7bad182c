import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse

from eval import graph_noise, graph_peers
from eval.graph_problems import candidate_lists, point_sets, random_graphs
from s3match.graph import solve
from s3match.graph.affinity import read_affinity
from s3match.graph.balancing import balance_affinity
from s3match.graph.eigenvectors import smac, spectral_matching
from s3match.graph.polishing import evident_matching
from s3match.graph.rounding import Degrees

METHODS = ["smac", "sm", "ga", "sdp"]
LIMITS = [(1, 1), (2, 1), (1, 2), (None, 1), (1, None)]


def objective(affinity, matches, n_b):
    pairs = matches[:, 0] * n_b + matches[:, 1]
    return affinity[np.ix_(pairs, pairs)].sum()


def within_limits(matches, limit_a, limit_b):
    counts = [np.bincount(matches[:, side]).max(initial=0) for side in (0, 1)]
    return counts[0] <= (limit_a or np.inf) and counts[1] <= (limit_b or np.inf)


def brute_force(affinity, n_a, n_b, limit_a, limit_b):
    """The best objective of all matchings, partial ones included."""
    choosers, choices = (n_a, n_b) if limit_a == 1 else (n_b, n_a)
    best = 0
    for partners in itertools.product(range(-1, choices), repeat=choosers):
        matches = np.array([pair for pair in enumerate(partners) if pair[1] >= 0], int).reshape(-1, 2)
        matches = matches if limit_a == 1 else matches[:, ::-1]
        if within_limits(matches, limit_a, limit_b):
            best = max(best, objective(affinity, matches, n_b))
    return best


def planted(matches, n_a, n_b):
    affinity = 0.3 * np.random.default_rng(0).random((n_a * n_b, n_a * n_b))
    pairs = matches[:, 0] * n_b + matches[:, 1]
    affinity[np.ix_(pairs, pairs)] = 1
    return affinity


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(
    ("n_a", "n_b", "limit_a", "truth"),
    [
        (4, 4, 1, [[0, 2], [1, 0], [2, 3], [3, 1]]),
        (3, 6, 1, [[0, 4], [1, 0], [2, 3]]),
        (6, 3, 1, [[1, 2], [4, 0], [5, 1]]),
        (3, 6, 2, [[0, 1], [0, 4], [1, 0], [1, 5], [2, 2], [2, 3]]),
        (3, 5, None, [[0, 1], [0, 2], [0, 4], [1, 0], [2, 3]]),
    ],
)
def test_relaxations_recover_a_planted_matching(method, balance, n_a, n_b, limit_a, truth):
    affinity = planted(np.array(truth), n_a, n_b)
    assert solve(affinity, n_a, n_b, method, balance, max_degree_a=limit_a, polish=False).tolist() == truth


def test_balancing_rescues_smac_on_the_posters_graphs():
    level = graph_noise.NOISE.index(2)
    assert graph_noise.error_curve("smac", True, 20, 20)[level] <= 5
    assert graph_noise.error_curve("smac", False, 20, 20)[level] >= 30


@pytest.mark.parametrize("n", [3, 5, 8])
def test_spectral_methods_agree_with_a_dense_eigensolver(n):
    affinity = np.random.default_rng(n).random((n * n, n * n)) ** 4
    affinity += affinity.T
    constraints = np.vstack([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))])
    basis = linalg.null_space(constraints[:-1] - constraints[-1])
    values, vectors = linalg.eigh(basis.T @ affinity @ basis)
    for relax, expected in (smac, basis @ vectors[:, -1]), (spectral_matching, linalg.eigh(affinity)[1][:, -1]):
        found = relax(read_affinity(affinity, n, n), Degrees(n, n)).ravel()
        np.testing.assert_allclose(found, expected * np.sign(expected.sum()), atol=1e-3)
    assert solve(affinity, n, n, return_bound=True)[1] == pytest.approx(n * values[-1], rel=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_balancing_makes_edge_similarities_bistochastic_by_scaling_alone(form):
    given_values = np.random.default_rng(0).random((16, 16)) ** 3
    affinity = balance_affinity(read_affinity(form(given_values), 4, 4), rounds=30)
    before, after = (
        sparse.coo_array(w).toarray().reshape(4, 4, 4, 4).swapaxes(1, 2).reshape(16, 16)
        for w in (given_values, affinity.matrix)
    )
    np.testing.assert_allclose([after.sum(0), after.sum(1)], 1, atol=1e-4)
    assert np.linalg.matrix_rank(after / before, rtol=1e-5) == 1


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from(LIMITS),
    st.sampled_from(METHODS[:3]),
    st.sampled_from([0.03, 0.3, 1]),
    st.sampled_from([1e-200, 1, 1e200]),
    st.integers(0, 1000),
)
def test_matchings_keep_their_limits_and_the_bound_holds(n_a, n_b, limits, method, density, scale, seed):
    values, keep = np.random.default_rng(seed).random((2, n_a * n_b, n_a * n_b))
    affinity = scale * values * (keep < density)
    matches, bound = solve(
        affinity, n_a, n_b, method, max_degree_a=limits[0], max_degree_b=limits[1], return_bound=True
    )
    assert within_limits(matches, *limits)
    assert len(matches) == min(n_a * (limits[0] or n_b), n_b * (limits[1] or n_a))
    assert bound >= brute_force(affinity, n_a, n_b, *limits)


@pytest.mark.parametrize(("n_a", "n_b"), [(4, 4), (2, 5), (4, 3)])
def test_the_bound_holds_when_every_matching_is_equally_good(n_a, n_b):
    assert solve(np.ones((n_a * n_b,) * 2), n_a, n_b, return_bound=True)[1] >= min(n_a, n_b) ** 2
    assert solve(np.eye(n_a * n_b), n_a, n_b, return_bound=True)[1] >= min(n_a, n_b)


def test_polishing_never_lowers_the_objective_and_often_raises_it():
    gains = []
    for affinity in np.random.default_rng(0).random((10, 42, 42)):
        rough, polished = (solve(affinity, 6, 7, balance=False, polish=polish) for polish in (False, True))
        gains.append(objective(affinity, polished, 7) - objective(affinity, rough, 7))
    assert min(gains) >= 0
    assert np.median(gains) > 0


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda w: (255 * w).astype(np.uint8),
        sparse.csr_matrix,
        sparse.coo_array,
        sparse.lil_array,
        lambda w: torch.tensor(w, requires_grad=True),
        lambda w: torch.tensor(w).bfloat16(),
        lambda w: torch.tensor(w).to_sparse(),
    ],
)
def test_every_form_of_input_gives_the_planted_answer(form):
    problem = point_sets(np.random.default_rng(0), 8, 0.003)
    matches = solve(form(problem.affinity), 8, 8)
    assert matches.dtype.kind == "i"
    assert problem.accuracy(matches) == 1


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, sparse.coo_array])
def test_the_callers_matrix_is_left_alone(form):
    original = point_sets(np.random.default_rng(0), 5, 0.01).affinity
    affinity = form(original)
    solve(affinity, 5, 5)
    np.testing.assert_array_equal(sparse.coo_array(affinity).toarray(), original)


def test_a_mostly_zero_array_is_solved_like_its_sparse_form():
    affinity = random_graphs(np.random.default_rng(0), 30, 60, 4).affinity
    np.testing.assert_array_equal(solve(affinity.toarray(), 30, 30), solve(affinity, 30, 30))


def test_short_candidate_lists_are_solved():
    problem = candidate_lists(np.random.default_rng(0), 200, 0.002)
    assert problem.accuracy(solve(problem.affinity, 200, 200)) >= 0.97


def test_no_peer_is_more_accurate_on_noisy_graphs():
    accuracy = graph_peers.compare("n²/10 edges, σ = 2", 20, 3)[:, 0]
    assert accuracy[0] >= accuracy[1:].max() > 0.3


def test_polishing_undoes_the_blur_of_balancing_on_point_sets():
    problems = [point_sets(np.random.default_rng(seed), 20, 0.03) for seed in range(20)]
    balanced, plain = (
        sum(objective(p.affinity, solve(p.affinity, 20, 20, balance=balance), 20) for p in problems)
        for balance in (True, False)
    )
    assert balanced == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_only_an_easy_problem_has_an_evident_answer(form):
    def evident(affinity):
        return evident_matching(read_affinity(form(sparse.coo_array(affinity).toarray()), 20, 20), Degrees(20, 20))

    for rng in map(np.random.default_rng, range(10)):
        easy = point_sets(rng, 20, 0.005)
        assert easy.accuracy(np.argwhere(evident(easy.affinity))) == 1
        assert evident(random_graphs(rng, 20, 80, 3).affinity) is None
        assert evident(1 + rng.random((400, 400)) / 100) is None


@pytest.mark.parametrize("seed", range(10))
def test_a_ring_is_not_matched_in_pieces(seed):
    rng, n = np.random.default_rng(seed), 40
    ends, truth, weights = np.stack([np.arange(n), np.roll(np.arange(n), 1)]), rng.permutation(n), rng.random(n)
    affinity = np.zeros((n * n, n * n), np.float32)
    for other in truth[ends], truth[ends[::-1]]:
        affinity[tuple(ends[:, :, None] * n + other[:, None])] = np.exp(-((weights[:, None] - weights) ** 2))
    assert solve(affinity + affinity.T, n, n)[:, 1].tolist() == truth.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_no_trade_of_partners_improves_a_polished_answer(seed):
    affinity = point_sets(np.random.default_rng(seed), 12, 0.04).affinity
    matches = solve(affinity, 12, 12, balance=False)
    for pair in map(list, itertools.combinations(range(12), 2)):
        traded = matches.copy()
        traded[pair, 1] = matches[pair[::-1], 1]
        assert objective(affinity, traded, 12) <= objective(affinity, matches, 12) * (1 + 1e-4)


def test_the_figure_is_written(tmp_path, capsys):
    graph_noise.main([str(tmp_path / "noise.png"), "--nodes", "5", "--trials", "1", "--sdp-trials", "1"])
    assert (tmp_path / "noise.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("| sdp |") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_two_thousand_nodes_fit_in_a_gigabyte():
    # ru_maxrss would start from the test runner's own size.
    script = """
import numpy as np, scipy.sparse, s3match.graph
n = 2000
pairs = np.arange(n) * n + np.random.default_rng(0).permutation(n)
links = (np.ones(2 * n), (np.tile(pairs, 2), np.r_[pairs, np.full(n, pairs[0])]))
matches = s3match.graph.solve(scipy.sparse.coo_array(links, shape=(n * n, n * n)), n, n)
assert (matches @ [n, 1] == pairs).all()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert 1024 * int(subprocess.check_output([sys.executable, "-c", script])) < 1e9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_empty_and_one_node_graphs(method, form):
    for n_a, n_b in (0, 0), (0, 3), (3, 0):
        matches, bound = solve(form(np.zeros((0, 0))), n_a, n_b, method, return_bound=True)
        assert (matches.shape, matches.dtype.kind, bound) == ((0, 2), "i", 0)
    for value in 0.0, 2.0:
        assert solve(form(np.full((1, 1), value)), 1, 1, method).tolist() == [[0, 0]]
    assert solve(form(np.diag([0.2, 0.9, 0.5])), 1, 3, method).tolist() == [[0, 1]]
    assert solve(form(np.diag([0.2, 0.5, 0.9])), 3, 1, method).tolist() == [[2, 0]]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, torch.tensor])
@pytest.mark.parametrize("background", [0.0, 1.0])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinite"), (-1e-9, "negative")])
def test_bad_values_are_named(form, background, value, word):
    affinity = np.full((6, 6), background)
    affinity[4, 1] = value
    with pytest.raises(ValueError, match=word):
        solve(form(affinity), 2, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"affinity": np.ones((6, 5))}, r"shape \(6, 5\).*\(6, 6\)"),
        ({"affinity": np.ones((1, 6, 6))}, "shape"),
        ({"affinity": np.ones((6, 6), complex)}, "real numbers"),
        ({"n_a": -2}, "n_a"),
        ({"n_b": 3.0}, "n_b"),
        ({"n_a": 5001}, "limit of 5,000"),
        ({"method": "rrwm"}, "unknown method 'rrwm'"),
        ({"method": "sdp", "n_a": 21, "n_b": 20}, "sdp.*limit"),
        ({"max_degree_b": 0}, "max_degree_b"),
        ({"max_degree_a": 2, "max_degree_b": None}, "many-to-many"),
        ({"n_a": 5000, "n_b": 5000, "max_degree_a": 2}, "max_degree has a limit"),
        ({"affinity": np.broadcast_to(1.0, (40000, 40000)), "n_a": 200, "n_b": 200}, "pass a sparse one"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        solve(**{"affinity": np.ones((6, 6)), "n_a": 2, "n_b": 3, **arguments})
