"""What every method returns."""

from typing import NamedTuple

import numpy as np


class Matches(NamedTuple):
    points_a: np.ndarray  # (K, 2)
    points_b: np.ndarray  # (K, 2)
    scores: np.ndarray  # (K,)
    solver: str
