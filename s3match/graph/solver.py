"""Graph matching from an affinity matrix: balance, relax, round, polish."""

from collections.abc import Callable
from numbers import Integral
from typing import Literal, overload

import numpy as np
from numpy.typing import NDArray

from s3match.graph import semidefinite
from s3match.graph.affinity import Affinity, AffinityLike, read_affinity
from s3match.graph.balancing import balance_affinity
from s3match.graph.eigenvectors import optimality_bound, smac, spectral_matching
from s3match.graph.graduated import graduated_assignment
from s3match.graph.polishing import evident_matching, polished_matching
from s3match.graph.rounding import Degrees, assign

RELAXATIONS: dict[str, Callable[[Affinity, Degrees], NDArray]] = {
    "smac": smac,
    "sm": spectral_matching,
    "ga": graduated_assignment,
    "sdp": semidefinite.semidefinite_relaxation,
}
MAX_NODES = 5000


@overload
def solve(
    affinity: AffinityLike, n_a: int, n_b: int, method: str = ..., balance: bool = ..., *,
    max_degree_a: int | None = ..., max_degree_b: int | None = ..., polish: bool = ...,
    return_bound: Literal[False] = ...,
) -> NDArray: ...  # fmt: skip
@overload
def solve(
    affinity: AffinityLike, n_a: int, n_b: int, method: str = ..., balance: bool = ..., *,
    max_degree_a: int | None = ..., max_degree_b: int | None = ..., polish: bool = ...,
    return_bound: Literal[True],
) -> tuple[NDArray, float]: ...  # fmt: skip
def solve(
    affinity: AffinityLike,
    n_a: int,
    n_b: int,
    method: str = "smac",
    balance: bool = True,
    *,
    max_degree_a: int | None = 1,
    max_degree_b: int | None = 1,
    polish: bool = True,
    return_bound: bool = False,
) -> NDArray | tuple[NDArray, float]:
    """Match two graphs' nodes so that xᵀWx is high. Returns (K, 2) sorted indices, as many as the limits allow.

    `affinity` is W: non-negative, (n_a * n_b, n_a * n_b), dense or sparse, from NumPy, SciPy or torch. Pair (i, j) has
    index i * n_b + j. `method` is "smac", "sm", "ga" or "sdp". `balance` first weakens the edges that resemble many
    others. `max_degree_a` is the most matches that a node of graph a may have, or None for any number; one of the two
    limits must be 1. `polish` improves the rounded answer by local search; with "smac", that search goes first, and
    an evident answer skips the relaxation. `return_bound` adds an upper bound on xᵀWx over all matchings, for W as
    given.
    """
    degrees = _degrees(n_a, n_b, max_degree_a, max_degree_b)
    if method not in RELAXATIONS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(RELAXATIONS)}")
    if method == "sdp" and degrees.n_a * degrees.n_b > semidefinite.MAX_PAIRS:
        raise ValueError(f'method "sdp" has a limit of n_a * n_b = {semidefinite.MAX_PAIRS}; use "smac" for more')
    given = read_affinity(affinity, degrees.n_a, degrees.n_b)
    if given.unit == 0:
        matches = np.argwhere(assign(np.zeros((n_a, n_b)), degrees)) if degrees.matches else np.empty((0, 2), np.intp)
        return (matches, 0.0) if return_bound else matches

    matching = evident_matching(given, degrees) if polish and method == "smac" else None
    if matching is None:
        weights = balance_affinity(given) if balance else given
        scores = RELAXATIONS[method](weights, degrees)
        matching = polished_matching(given, weights, scores, degrees) if polish else assign(scores, degrees)
    matches = np.column_stack((matching > 0).nonzero())
    return (matches, optimality_bound(given, degrees)) if return_bound else matches


def _degrees(n_a: int, n_b: int, limit_a: int | None, limit_b: int | None) -> Degrees:
    for name, n in ("n_a", n_a), ("n_b", n_b):
        if not isinstance(n, Integral) or not 0 <= n <= MAX_NODES:
            raise ValueError(f"{name} must be a whole number from 0 to the limit of {MAX_NODES:,} nodes, not {n!r}")
    for name, limit in ("max_degree_a", limit_a), ("max_degree_b", limit_b):
        if limit is not None and (not isinstance(limit, Integral) or limit < 1):
            raise ValueError(f"{name} must be a positive whole number or None, not {limit!r}")
    if limit_a != 1 and limit_b != 1:
        raise ValueError("one of max_degree_a and max_degree_b must be 1: many-to-many matching is not supported")
    degrees = Degrees(int(n_a), int(n_b), int(min(limit_a or n_b, n_b)), int(min(limit_b or n_a, n_a)))
    # Rounding gives each node one row for each match that it may have.
    for limit, partners in (degrees.limit_a, degrees.n_b), (degrees.limit_b, degrees.n_a):
        if limit < partners and limit * degrees.n_a * degrees.n_b > MAX_NODES**2:
            raise ValueError(f"n_a * n_b * max_degree has a limit of {MAX_NODES**2:,}, unless max_degree is None")
    return degrees
