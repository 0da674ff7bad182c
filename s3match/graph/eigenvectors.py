"""Spectral matching, plain (SM) and with affine constraints (SMAC), and the bound that SMAC gives.

Cour, Srinivasan and Shi, "Balanced Graph Matching".
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh

from s3match.graph.affinity import Affinity
from s3match.graph.rounding import Degrees

if TYPE_CHECKING:
    from torch import Tensor

TOLERANCE = 1e-3  # of an eigenvector's residual, relative to its eigenvalue
BOUND_TOLERANCE = 1e-5
LANCZOS_VECTORS = 8
TINY = 1e-30


def degree_correction[Vector: (Tensor, NDArray)](count: Vector, slack: float) -> Callable[[Vector], Vector]:
    """For one graph's constraints Cx = tb, with t free: what P takes from each candidate, given its node's degree.

    `count` (..., n) is the number of candidates at each node. C has disjoint rows, so CCᵀ is diagonal and nothing needs
    inverting. With `slack`, each node has that many more candidates, of score zero, which take their share of the
    correction, so that the node can stay unmatched.
    """
    share = (count > 0) / (count + slack)
    weight = share / (share.sum(-1)[..., None] + TINY)
    return lambda degree: (degree - (degree * weight).sum(-1)[..., None]) * share


def spectral_matching(affinity: Affinity, degrees: Degrees) -> NDArray:
    """SM (Leordeanu and Hebert): the leading eigenvector of W, as (n_a, n_b), with no regard to the limits."""
    vector = _leading_eigenvector(affinity.times, np.ones(degrees.n_a * degrees.n_b, np.float32), TOLERANCE)
    return vector.reshape(degrees.n_a, degrees.n_b)


def smac(affinity: Affinity, degrees: Degrees) -> NDArray:
    """The leading eigenvector of PWP, as (n_a, n_b)."""
    project = _grid_projector(degrees)
    start = np.ones(degrees.n_a * degrees.n_b, np.float32)
    vector = _leading_eigenvector(lambda x: project(affinity.times(project(x))), start, TOLERANCE)
    return project(vector).reshape(degrees.n_a, degrees.n_b)


def optimality_bound(affinity: Affinity, degrees: Degrees) -> float:
    """An upper bound on xᵀWx over all matchings, in the caller's units: n · λmax(PWP) for equal graphs."""
    project = _grid_projector(degrees)

    def times(x: NDArray) -> NDArray:
        return project(affinity.times(project(x)))

    # A uniform start can be orthogonal to the leading eigenvector of a symmetric problem.
    start = np.random.default_rng(0).standard_normal(degrees.n_a * degrees.n_b, dtype=np.float32)
    vector = _leading_eigenvector(times, start, BOUND_TOLERANCE)
    image = times(vector).astype(np.float64)
    value = image @ vector
    eigenvalue = value * (1 + BOUND_TOLERANCE) + np.linalg.norm(image - value * vector)
    # Every largest matching is Py for some y with |y|² ≤ matches · (1 + dummies).
    spare_a, spare_b = degrees.spare
    dummies = (1 - spare_a) * degrees.limit_a / degrees.n_b if spare_a else 0
    dummies += (1 - spare_b) * degrees.limit_b / degrees.n_a if spare_b else 0
    return float(degrees.matches * (1 + dummies) * eigenvalue * affinity.unit)


def _grid_projector(degrees: Degrees) -> Callable[[NDArray], NDArray]:
    """P when every pair is a candidate. The two graphs' projections then commute, and their product is exact.

    A graph with spare capacity is padded with dummy partners, which shrinks its degrees' deviations to the spare
    share instead of to 0. The slack here takes the square root of that, because P is applied on both sides of W.
    """
    n_a, n_b = degrees.n_a, degrees.n_b
    root_a, root_b = np.sqrt(degrees.spare).tolist()
    correction_a = degree_correction(np.full(n_a, n_b, np.float32), n_b * root_a / (1 - root_a))
    correction_b = degree_correction(np.full(n_b, n_a, np.float32), n_a * root_b / (1 - root_b))

    def project(scores: NDArray) -> NDArray:
        x = scores.reshape(n_a, n_b)
        x = x - correction_b(x.sum(0))
        x -= correction_a(x.sum(1))[:, None]
        return x.ravel()

    return project


def _leading_eigenvector(times: Callable[[NDArray], NDArray], start: NDArray, tolerance: float) -> NDArray:
    """Of unit length and non-negative sum."""
    size = len(start)
    if size == 1:
        return np.ones(1, np.float32)
    operator = LinearOperator((size, size), times, dtype=np.float32)
    vector = eigsh(operator, 1, which="LA", v0=start, ncv=min(size, LANCZOS_VECTORS), tol=tolerance)[1][:, 0]
    return vector if vector.sum() >= 0 else -vector
