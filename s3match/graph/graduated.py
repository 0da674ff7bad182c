"""Graduated assignment (GA; Gold and Rangarajan): softassign steps along the gradient as the temperature falls."""

import numpy as np
from numpy.typing import NDArray

from s3match.graph.affinity import Affinity
from s3match.graph.eigenvectors import TINY
from s3match.graph.rounding import Degrees

SCHEDULE = np.geomspace(1, 40, 40)  # inverse temperatures, for a gradient whose peak is 1
SINKHORN_ROUNDS = 5


def graduated_assignment(
    affinity: Affinity, degrees: Degrees, start: NDArray | None = None, schedule: NDArray = SCHEDULE
) -> NDArray:
    """Soft assignments (n_a, n_b), from uniform ones unless there is a `start`."""
    x = np.ones((degrees.n_a, degrees.n_b), np.float32) if start is None else start
    for beta in schedule.tolist():
        gradient = affinity.times(x)
        x = _softassign(gradient * (beta / max(gradient.max(), TINY)), degrees)
    return x


def _softassign(logits: NDArray, degrees: Degrees) -> NDArray:
    """exp(logits), scaled so that one graph's nodes meet their limit and the other's do not pass theirs."""
    if degrees.spare[0]:
        return _softassign(logits.T, degrees.transposed).T
    kernel = np.exp(logits - logits.max(1, keepdims=True))
    ceiling = 1 if degrees.spare[1] else np.inf
    columns = np.ones(degrees.n_b, np.float32)
    for _ in range(SINKHORN_ROUNDS):
        rows = degrees.limit_a / (kernel @ columns)
        columns = np.minimum(degrees.limit_b / (rows @ kernel), ceiling)
    kernel *= rows[:, None]
    kernel *= columns
    return kernel
