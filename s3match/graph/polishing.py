"""Local search from a relaxation's scores."""

import numpy as np
from numpy.typing import NDArray

from s3match.graph.affinity import Affinity
from s3match.graph.graduated import graduated_assignment
from s3match.graph.rounding import Degrees, assign

SCHEDULE = np.geomspace(20, 40, 10)  # starts cold enough to remember the relaxation's answer
IPFP_STEPS = 30
MIN_CONTRAST = 2.0  # times the mean similarity
MIN_AGREEMENT = 0.7  # share of the matches


def polished_matching(given: Affinity, balanced: Affinity, scores: NDArray, degrees: Degrees) -> NDArray:
    """A 0/1 matrix near the `scores` that the relaxation found with `balanced`.

    Balancing finds the right region, but blurs the choice between close rivals. So the search uses the affinity as
    given where that plainly supports the region too, provided that it stays there.
    """
    rounded = assign(scores, degrees)
    if given is not balanced and _stands_out(given, rounded):
        matching = _local_optimum(given, scores, rounded, degrees)
        if np.vdot(matching, rounded) >= MIN_AGREEMENT * degrees.matches:
            return matching
    return _local_optimum(balanced, scores, rounded, degrees)


def _stands_out(affinity: Affinity, matching: NDArray) -> bool:
    """Whether the edges that the matching pairs up are much more alike than their alternatives."""
    chosen = matching.ravel() > 0
    values, columns = affinity.row_entries(chosen)
    paired = values[chosen[columns]]
    return bool(paired.sum() * np.count_nonzero(values) > MIN_CONTRAST * values.sum() * np.count_nonzero(paired))


def _local_optimum(affinity: Affinity, scores: NDArray, rounded: NDArray, degrees: Degrees) -> NDArray:
    """The better of two: the one reached by annealing the scores, and the one nearest their rounding."""
    annealed = assign(graduated_assignment(affinity, degrees, scores.clip(min=0), SCHEDULE), degrees)
    optima = (_ipfp(affinity, start, degrees) for start in (annealed, rounded))
    return max(optima, key=lambda optimum: optimum[1])[0]


def _ipfp(affinity: Affinity, matching: NDArray, degrees: Degrees) -> tuple[NDArray, float]:
    """Integer projected fixed point (Leordeanu, Hebert and Sukthankar): a matching no worse, and its xᵀWx."""
    x, gradient = matching, affinity.times(matching)
    best, best_value = matching, float(np.vdot(x, gradient))
    for _ in range(IPFP_STEPS):
        vertex = assign(gradient, degrees)
        slope = np.vdot(vertex - x, gradient)
        if slope <= 1e-4 * best_value:
            break
        at_vertex = affinity.times(vertex)
        value = float(np.vdot(vertex, at_vertex))
        if value > best_value:
            best, best_value = vertex, value
        curvature = np.vdot(vertex - x, at_vertex - gradient)
        step = 1 if curvature >= -slope else -slope / curvature
        x, gradient = x + step * (vertex - x), gradient + step * (at_vertex - gradient)
    return best, best_value
