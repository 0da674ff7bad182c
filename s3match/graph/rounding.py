"""From soft scores (n_a, n_b) to a matching within the degree limits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment


@dataclass(frozen=True)
class Degrees:
    """The poster's Cx ≤ b: each of n_a nodes has at most `limit_a` matches, and likewise in graph b."""

    n_a: int
    n_b: int
    limit_a: int = 1
    limit_b: int = 1

    @property
    def matches(self) -> int:
        """Affinities are non-negative, so some best matching has as many pairs as the limits allow."""
        return min(self.n_a * self.limit_a, self.n_b * self.limit_b)

    @property
    def spare(self) -> tuple[float, float]:
        """The share of each graph's capacity that such a matching leaves unused. One of the two is 0."""
        return 1 - self.matches / (self.n_a * self.limit_a), 1 - self.matches / (self.n_b * self.limit_b)

    @property
    def transposed(self) -> Degrees:
        return Degrees(self.n_b, self.n_a, self.limit_b, self.limit_a)


def assign(scores: NDArray, degrees: Degrees) -> NDArray:
    """The 0/1 matrix with the highest total score."""
    if degrees.limit_b > 1:
        return assign(scores.T, degrees.transposed).T
    if degrees.limit_a >= degrees.n_b:
        rows, columns = scores.argmax(0), np.arange(degrees.n_b)
    else:
        copies, columns = linear_sum_assignment(scores.repeat(degrees.limit_a, axis=0), maximize=True)
        rows = copies // degrees.limit_a
    matching = np.zeros(scores.shape, np.float32)
    matching[rows, columns] = 1
    return matching
