"""Figures of one pair's matches, and of a list of errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from eval.datasets import Pair
from eval.results import Matches
from eval.truth import Homography
from eval.views import inside, transform

COVERAGE_CELLS = 16  # along each side of image a
SCORE_BINS = 10
MMA_THRESHOLDS_PX = (1, 3, 5)
REPEATED_PX = 3.0


@dataclass(frozen=True)
class Record:
    """One method's result on one pair. Shares run from 0 to 1."""

    name: str
    kind: str
    errors: list[float]  # one for each seed of the estimator; infinite for a failure
    solver: str
    matches: int
    correct: int
    coverage: float
    accuracies: list[float]  # the share of matches within each of MMA_THRESHOLDS_PX
    repeatability: float | None  # planar pairs only
    matches_by_score: list[int]
    correct_by_score: list[int]


def auc(errors: ArrayLike, threshold: float) -> float:
    """The area under the cumulative error curve up to `threshold`, in percent."""
    return 100 * float(np.clip(1 - np.asarray(errors) / threshold, 0, 1).mean())


def measure(pair: Pair, matches: Matches, keypoints: Sequence[np.ndarray], seeds: int, correct_px: float) -> Record:
    """`matches` and the two images' `keypoints` are in the pixels that the method saw."""
    points_a, points_b = pair.a.restore(matches.points_a), pair.b.restore(matches.points_b)
    residuals = pair.truth.residuals(points_a, points_b)
    correct = residuals <= correct_px
    bins = np.clip(matches.scores * SCORE_BINS, 0, SCORE_BINS - 1).astype(int)
    repeated = None
    if isinstance(pair.truth, Homography):
        repeated = repeatability(pair.truth, pair.a.restore(keypoints[0]), pair.b.restore(keypoints[1]))
    return Record(
        name=pair.name,
        kind=pair.kind,
        errors=[pair.truth.error(points_a, points_b, seed) for seed in range(seeds)],
        solver=matches.solver,
        matches=len(residuals),
        correct=int(correct.sum()),
        coverage=coverage(pair, points_a[correct]),
        accuracies=[_share(residuals <= threshold) for threshold in MMA_THRESHOLDS_PX],
        repeatability=repeated,
        matches_by_score=np.bincount(bins, minlength=SCORE_BINS).tolist(),
        correct_by_score=np.bincount(bins[correct], minlength=SCORE_BINS).tolist(),
    )


def coverage(pair: Pair, points_a: np.ndarray) -> float:
    """Of a's grid cells whose centres are in the overlap, the share that holds one of the points."""
    cell = np.array(pair.a.size) / COVERAGE_CELLS
    centres = (np.indices((COVERAGE_CELLS, COVERAGE_CELLS)).reshape(2, -1).T + 0.5) * cell - 0.5
    held = np.zeros((COVERAGE_CELLS, COVERAGE_CELLS), bool)
    held[tuple(((points_a + 0.5) / cell).astype(int).clip(0, COVERAGE_CELLS - 1).T)] = True
    return _share(held.ravel()[pair.truth.overlaps(centres)])


def repeatability(truth: Homography, keypoints_a: np.ndarray, keypoints_b: np.ndarray) -> float:
    """Of both images' keypoints in the overlap, the share with one of the other image's nearby, in b's frame."""
    a = transform(truth.a_to_b, keypoints_a[truth.overlaps(keypoints_a)])
    b = keypoints_b[inside(transform(np.linalg.inv(truth.a_to_b), keypoints_b), truth.size_a)]
    distances = np.concatenate([KDTree(b).query(a)[0], KDTree(a).query(b)[0]])
    return _share(distances <= REPEATED_PX)


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else 0.0
