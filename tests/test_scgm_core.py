"""The parts of SCGM that photos and landmarks share, against dense and looped references."""

import math

import numpy as np
import pytest
import torch
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import linear_sum_assignment

from s3match.graph.association import AssociationGraph
from s3match.graph.bbgm import blackbox_match, quadratic_match
from s3match.graph.ngm import NgmLayer, aggregate
from s3match.graph.sinkhorn import sinkhorn
from s3match.graph.spline import SplineConvolution, SplineEncoder, spline_basis
from s3match.training.graph_augmentation import candidate_labels, delete_nodes, insert_nodes, mix_labels, mix_nodes
from s3match.training.graph_losses import hamming_loss, node_contrastive_loss, permutation_loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def complete(n_a, n_b, pairs=1, keep=1.0):
    slots = torch.arange(n_a * n_b).expand(pairs, -1)
    neighbours = torch.randint(n_a * n_b, (*slots.shape, 3))
    return AssociationGraph(slots // n_b, slots % n_b, torch.rand(slots.shape) < keep, neighbours, n_a, n_b)


@pytest.mark.parametrize("slack", [-1.0, 0.0, 2.0])
def test_sinkhorn_reaches_the_dense_fixed_point(slack):
    graph, logits = complete(4, 6, pairs=3, keep=0.7), 2 * torch.randn(3, 24)
    kernel = ((logits - slack).exp() * graph.valid).view(3, 4, 6).double()
    v = torch.ones(3, 1, 6)
    for _ in range(500):
        u = 1 / (1 + (kernel * v).sum(2, keepdim=True))
        v = 1 / (1 + (kernel * u).sum(1, keepdim=True))
    torch.testing.assert_close(sinkhorn(graph, logits, 200, slack), (u * kernel * v).flatten(1).float())


def test_sharp_sinkhorn_finds_the_best_assignment_and_leaves_outliers_out():
    scores = torch.rand(5, 5) + torch.eye(5)[torch.randperm(5)]
    padded = torch.nn.functional.pad(scores, (0, 2, 0, 1), value=-1.0)
    plan = sinkhorn(complete(6, 7), 30 * padded.view(1, -1), 50).view(6, 7)
    np.testing.assert_array_equal((plan > 0.5).nonzero().T, linear_sum_assignment(scores, maximize=True))


@pytest.mark.parametrize("scale", [1, 100, 1e4])
def test_sinkhorn_and_its_loss_stay_finite(scale):
    graph, logits = complete(9, 7, pairs=4, keep=0.5), (scale * torch.randn(4, 63)).requires_grad_()
    plan = sinkhorn(graph, logits, 20)
    permutation_loss(plan, torch.rand(4, 63), graph.valid).backward()
    assert logits.grad.isfinite().all()
    assert (plan[~graph.valid] == 0).all() and (plan.view(4, 9, 7).sum(1) < 1 + 1e-5).all()


def test_spline_convolution_interpolates_its_kernel():
    layer, x = SplineConvolution(3, 5).requires_grad_(False), torch.randn(2, 6, 3)
    offsets, neighbours = 2 * torch.rand(2, 6, 4, 2) - 1, torch.randint(6, (2, 6, 4))
    offsets[0, 1] = torch.tensor([1.0, -1.0])
    edge_valid = torch.rand(2, 6, 4) < 0.7
    edge_valid[0, 0] = False
    kernel = RegularGridInterpolator([np.linspace(-1, 1, 5)] * 2, layer.knots.weight.view(5, 5, 3, 3).numpy())
    expected = layer.root(x).numpy()
    for p, n in np.ndindex(2, 6):
        edges = edge_valid[p, n].nonzero()[:, 0]
        messages = [kernel(offsets[p, n, k].numpy()[::-1])[0] @ x[p, neighbours[p, n, k]].numpy() for k in edges]
        expected[p, n] += np.max(messages, 0) if messages else 0
    np.testing.assert_allclose(layer(x, *spline_basis(offsets, neighbours, 5), edge_valid), expected, atol=1e-5)


def test_each_head_weights_its_own_channels():
    messages, neighbours, affinity = torch.randn(2, 7, 6), torch.randint(7, (2, 7, 3)), torch.randn(2, 7, 3, 2)
    expected = (messages[torch.arange(2)[:, None, None], neighbours] * affinity.repeat_interleave(3, -1)).mean(2)
    torch.testing.assert_close(aggregate(messages, neighbours, affinity), expected)


def test_ngm_ignores_padding():
    graph, model = complete(4, 5, pairs=2, keep=0.6), NgmLayer(2, 16, heads=2)
    x, affinity = torch.randn(2, 20, 2), torch.rand(2, 20, 3, 2)
    other = torch.where(graph.valid[..., None], x, 100 * torch.randn_like(x))
    torch.testing.assert_close(model(x, graph, affinity)[graph.valid], model(other, graph, affinity)[graph.valid])


def test_tensors_are_made_on_the_inputs_device():
    graph, model, encoder = complete(4, 4), NgmLayer(1, 16), SplineEncoder(8, 4)
    features, valid, affinity = torch.randn(1, 4, 8), torch.ones(1, 4, dtype=torch.bool), torch.rand(1, 16, 3, 1)
    edges = torch.rand(1, 4, 2, 2), torch.randint(4, (1, 4, 2)), torch.ones(1, 4, 2, dtype=torch.bool)
    with torch.device("meta"):
        mixed, partner = mix_nodes(encoder(features, *edges), delete_nodes(valid, 0.1))
        plan = sinkhorn(graph, model((mixed @ features.mT).view(1, 16, 1), graph, affinity)[..., 0], 3)
        loss = permutation_loss(plan, mix_labels(graph, partner, partner), graph.valid)
        assert math.isfinite((loss + node_contrastive_loss(mixed, features, valid)).item())


@pytest.mark.parametrize("rate", [0.4, torch.tensor([[0.0], [0.2], [0.4]])])
def test_mixed_labels_follow_the_mixed_features(rate):
    """With one-hot features, a mixed node's similarity to view b is exactly its label."""
    a_to_b, valid = torch.rand(3, 8).argsort(1), torch.rand(3, 8) < 0.8
    mixed, partner = mix_nodes(torch.eye(8)[a_to_b], valid, rate)
    torch.testing.assert_close(mix_labels(complete(8, 8, pairs=3), a_to_b, partner, rate), mixed.flatten(1))
    assert (valid.gather(1, partner) == valid).all() and (partner.sort(1).values == torch.arange(8)).all()
    assert (partner != torch.arange(8)).any()


def test_outliers_have_no_label():
    assert candidate_labels(complete(2, 2), torch.tensor([[-1, 0]])).tolist() == [[0, 0, 1, 0]]


def test_insertion_and_deletion():
    valid = (torch.arange(1000) < 900).expand(3, -1)
    spare = (torch.arange(1000) < 950).expand(3, -1)
    grown = insert_nodes(valid, spare, torch.tensor([0, 7, 80]), torch.Generator().manual_seed(1))
    assert grown.sum(1).tolist() == [900, 907, 950] and grown[valid].all() and not grown[~spare].any()
    shrunk = delete_nodes(valid, 0.25)
    assert not shrunk[~valid].any() and shrunk[valid].float().mean() == pytest.approx(0.75, abs=0.03)


def test_contrastive_loss_is_equations_9_to_11():
    nodes = torch.nn.functional.normalize(torch.randn(2, 2, 4, 5), dim=-1)
    shared = torch.rand(2, 4) < 0.7
    expected = 0
    for own, other in [(nodes[0][shared], nodes[1][shared]), (nodes[1][shared], nodes[0][shared])]:
        for i, node in enumerate(own):
            negatives = sum((2 * node @ view[j]).exp() for view in (own, other) for j in range(len(own)) if j != i)
            positive = (2 * node @ other[i]).exp()
            expected -= (positive / (positive + negatives)).log() / len(own)
    torch.testing.assert_close(node_contrastive_loss(*nodes, shared), expected)
    assert node_contrastive_loss(*nodes, shared & False) == 0


@pytest.mark.parametrize("loss", [permutation_loss, hamming_loss])
def test_soft_labels_give_equation_5(loss):
    plan, valid = torch.rand(1, 16), torch.ones(1, 16, dtype=torch.bool)
    true, permuted = torch.eye(4).view(1, 16), torch.eye(4).roll(1, 0).view(1, 16)
    expected = 0.6 * loss(plan, true, valid) + 0.4 * loss(plan, permuted, valid)
    torch.testing.assert_close(loss(plan, 0.6 * true + 0.4 * permuted, valid), expected)
    assert loss(true, true, valid) == pytest.approx(0, abs=1e-4) and loss(permuted, true, valid) >= 2


def objective(graph, unary, pairwise, x):
    return (unary * x).sum(-1) + (pairwise * x[..., None] * x[..., graph.neighbours[0]]).sum((-1, -2))


def test_quadratic_solver_is_near_brute_force_and_may_leave_nodes_out():
    every = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 12)
    every = every[(every.view(-1, 3, 4).sum(1) <= 1).all(1) & (every.view(-1, 3, 4).sum(2) <= 1).all(1)]
    exact, sizes = 0, set()
    for _ in range(30):
        graph, unary, pairwise = complete(3, 4, keep=0.9), torch.randn(1, 12) - 0.7, torch.rand(1, 12, 3) / 2
        allowed = every[(every <= graph.valid).all(1)]
        x = quadratic_match(graph, unary, pairwise)
        assert (allowed == x).all(1).any()
        exact += objective(graph, unary, pairwise, x) > objective(graph, unary, pairwise, allowed).max() - 1e-4
        sizes.add(int(x.sum()))
    assert exact >= 25 and len(sizes) > 1


def test_bbgm_learns_through_its_edges_what_unary_scores_cannot_give():
    slots, labels = torch.arange(16)[None], torch.eye(4).view(1, 16)
    graph = AssociationGraph(slots // 4, slots % 4, slots >= 0, slots.expand(16, 16)[None], 4, 4)
    unary, pairwise = 1 + torch.rand(1, 16) / 2, torch.zeros(1, 16, 16, requires_grad=True)
    assert not quadratic_match(graph, unary, pairwise).equal(labels)
    for _ in range(20):
        loss = hamming_loss(blackbox_match(graph, unary, pairwise, labels), labels, graph.valid)
        pairwise = pairwise - 8 * torch.autograd.grad(loss, pairwise)[0]
    assert quadratic_match(graph, unary, pairwise).equal(labels)
