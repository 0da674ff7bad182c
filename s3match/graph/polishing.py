"""Local search: from a relaxation's scores, or alone where the problem is easy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from s3match.graph.affinity import Affinity, Rows
from s3match.graph.graduated import graduated_assignment
from s3match.graph.rounding import Degrees, assign

SCHEDULE = np.geomspace(20, 40, 10)  # starts cold enough to remember the relaxation's answer
IPFP_STEPS, SWAPS = 30, 30
MIN_GAIN = 1e-6  # of a swap, as a share of the objective
MIN_CONTRAST = 2.0  # times the mean similarity
MIN_AGREEMENT = 0.7  # share of the matches
EVIDENT = 0.75  # of the way from a random pairing of edges to each edge's best
FEWEST_EDGES = 64  # fewer fit well by chance
QUICK_STEPS = 6


class Vertex(NamedTuple):
    matching: NDArray  # x, of 0 and 1
    gradient: NDArray  # Wx
    value: float  # xᵀWx


def evident_matching(affinity: Affinity, degrees: Degrees) -> NDArray | None:
    """The 0/1 matrix that a short search finds, if it pairs every edge, and with nearly the best on offer."""
    start = assign(affinity.times(np.ones((degrees.n_a, degrees.n_b), np.float32)), degrees)
    found = _ipfp(affinity, start, degrees, QUICK_STEPS)
    rows = affinity.rows(_pairs(found.matching))
    chance = rows.total / degrees.n_b
    if not FEWEST_EDGES <= np.count_nonzero(rows.best) <= np.count_nonzero(rows.paired):
        return None
    if found.value - chance <= EVIDENT * (rows.best.sum() - chance):
        return None
    return _swapped(affinity, found, rows)


def polished_matching(given: Affinity, balanced: Affinity, scores: NDArray, degrees: Degrees) -> NDArray:
    """A 0/1 matrix near the `scores` that the relaxation found with `balanced`.

    Balancing finds the right region, but blurs the choice between close rivals. So the search uses the affinity as
    given where that plainly supports the region too, provided that it stays there.
    """
    rounded = assign(scores, degrees)
    if given is not balanced and _stands_out(given.rows(_pairs(rounded))):
        matching = _local_optimum(given, scores, rounded, degrees)
        if np.vdot(matching, rounded) >= MIN_AGREEMENT * degrees.matches:
            return matching
    return _local_optimum(balanced, scores, rounded, degrees)


def _pairs(matching: NDArray) -> NDArray:
    return (matching.ravel() > 0).nonzero()[0]


def _vertex(affinity: Affinity, matching: NDArray) -> Vertex:
    gradient = affinity.times(matching)
    return Vertex(matching, gradient, float(np.vdot(matching, gradient)))


def _stands_out(rows: Rows) -> bool:
    """Whether the edges that a matching pairs up are much more alike than their alternatives."""
    return bool(rows.paired.sum() * rows.nonzero > MIN_CONTRAST * rows.total * np.count_nonzero(rows.paired))


def _local_optimum(affinity: Affinity, scores: NDArray, rounded: NDArray, degrees: Degrees) -> NDArray:
    """The better of two: the one reached by annealing the scores, and the one nearest their rounding."""
    annealed = assign(graduated_assignment(affinity, degrees, scores.clip(min=0), SCHEDULE), degrees)
    optima = (_ipfp(affinity, start, degrees, IPFP_STEPS) for start in (annealed, rounded))
    best = max(optima, key=lambda optimum: optimum.value)
    return _swapped(affinity, best, affinity.rows(_pairs(best.matching)))


def _ipfp(affinity: Affinity, matching: NDArray, degrees: Degrees, steps: int) -> Vertex:
    """Integer projected fixed point (Leordeanu, Hebert and Sukthankar): a matching no worse."""
    x, gradient, _ = best = _vertex(affinity, matching)
    for _ in range(steps):
        matching = assign(gradient, degrees)
        direction = matching - x
        slope = float(np.vdot(direction, gradient))
        if slope <= 1e-4 * best.value:
            break
        vertex = _vertex(affinity, matching)
        best = vertex if vertex.value > best.value else best
        curvature = float(np.vdot(direction, vertex.gradient)) - slope
        step = 1 if curvature >= -slope else -slope / curvature
        x, gradient = x + step * direction, gradient + step * (vertex.gradient - gradient)
    return best


def _swapped(affinity: Affinity, best: Vertex, rows: Rows) -> NDArray:
    """The matching of `best`, with two nodes trading partners while that raises xᵀWx.

    The gradient, and so IPFP, overlooks the edge between the two. It is taken to match as well after the trade.
    """
    for _ in range(SWAPS):
        node_a, node_b = np.divmod(_pairs(best.matching), affinity.n_b)
        crossed = best.gradient.take(node_a, 0).take(node_b, 1)
        gains = crossed - crossed.diagonal() + rows.paired
        gains = (gains + gains.T) * ((node_a[:, None] != node_a) & (node_b[:, None] != node_b))
        first, second = divmod(int(gains.argmax()), len(gains))
        if gains[first, second] <= MIN_GAIN * best.value:
            break
        traded = best.matching.copy()
        traded[node_a[[first, second, first, second]], node_b[[first, second, second, first]]] = 0, 0, 1, 1
        if (vertex := _vertex(affinity, traded)).value <= best.value:
            break
        best, rows = vertex, affinity.rows(_pairs(traded))
    return best.matching
