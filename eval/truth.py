"""The ground truth of a pair: how wrong a fitted model is, how wrong each match is, and where matches can lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import poselib

from eval.views import Size, corners, inside, transform

MIN_MATCHES = 6
MAX_ITERATIONS = 2000
HOMOGRAPHY_THRESHOLD_PX = 2.0
EPIPOLAR_THRESHOLD_PX = 1.0
MIN_EPIPOLAR_ITERATIONS = 300
GRID_STEP_PX = 10


@dataclass(frozen=True)
class Homography:
    """A planar pair. Its error is in pixels, at a's corners or else on a grid inside the overlap."""

    a_to_b: np.ndarray
    size_a: Size
    size_b: Size
    over_overlap: bool = False

    def error(self, points_a: np.ndarray, points_b: np.ndarray, seed: int) -> float:
        if len(points_a) < MIN_MATCHES:
            return np.inf
        options = {"max_reproj_error": HOMOGRAPHY_THRESHOLD_PX, "max_iterations": MAX_ITERATIONS, "seed": seed}
        fitted, _ = poselib.estimate_homography(points_a, points_b, options)
        probes = self._probes()
        return _finite(self.residuals(probes, transform(fitted, probes)).mean())

    def residuals(self, points_a: np.ndarray, points_b: np.ndarray) -> np.ndarray:
        """Each match's distance from its true place in b, in pixels."""
        return np.linalg.norm(transform(self.a_to_b, points_a) - points_b, axis=1)

    def overlaps(self, points_a: np.ndarray) -> np.ndarray:
        return inside(transform(self.a_to_b, points_a), self.size_b)

    def _probes(self) -> np.ndarray:
        if not self.over_overlap:
            return corners(self.size_a)
        grid = np.mgrid[: self.size_a[0] : GRID_STEP_PX, : self.size_a[1] : GRID_STEP_PX].reshape(2, -1).T
        return grid[self.overlaps(grid)]


@dataclass(frozen=True)
class Pose:
    """A calibrated pair. Its error is in degrees: the larger of the rotation's and the sign-free translation's."""

    K_a: np.ndarray
    K_b: np.ndarray
    a_to_b: np.ndarray  # 4 x 4, between the cameras' frames
    size_b: Size

    def error(self, points_a: np.ndarray, points_b: np.ndarray, seed: int) -> float:
        if len(points_a) < MIN_MATCHES:
            return np.inf
        cameras = _camera(self.K_a), _camera(self.K_b)
        pose, info = poselib.estimate_relative_pose(points_a, points_b, *cameras, _epipolar_options(seed))
        return pose_error(pose.R, pose.t, self.a_to_b) if info["num_inliers"] else np.inf

    def residuals(self, points_a: np.ndarray, points_b: np.ndarray) -> np.ndarray:
        """Each match's Sampson distance from the true epipolar geometry, in pixels."""
        fundamental, a, b = self._fundamental(), _homogeneous(points_a), _homogeneous(points_b)
        lines_b, lines_a = a @ fundamental.T, b @ fundamental
        return np.abs((lines_b * b).sum(axis=1)) / np.linalg.norm(np.hstack([lines_a[:, :2], lines_b[:, :2]]), axis=1)

    def overlaps(self, points_a: np.ndarray) -> np.ndarray:
        """Whether each point's epipolar line crosses b. Without depth, that is all that is known of the overlap."""
        sides = _homogeneous(points_a) @ self._fundamental().T @ _homogeneous(corners(self.size_b)).T
        return (sides.min(axis=1) <= 0) & (sides.max(axis=1) >= 0)

    def _fundamental(self) -> np.ndarray:
        essential = np.cross(self.a_to_b[:3, 3], self.a_to_b[:3, :3].T).T
        return np.linalg.inv(self.K_b).T @ essential @ np.linalg.inv(self.K_a)


@dataclass(frozen=True)
class Unrelated:
    """Photos of different scenes. The error is the number of matches that survive a fundamental-matrix fit."""

    def error(self, points_a: np.ndarray, points_b: np.ndarray, seed: int) -> float:
        if len(points_a) < 8:
            return 0.0
        return float(poselib.estimate_fundamental(points_a, points_b, _epipolar_options(seed))[1]["num_inliers"])

    def residuals(self, points_a: np.ndarray, points_b: np.ndarray) -> np.ndarray:
        return np.full(len(points_a), np.inf)

    def overlaps(self, points_a: np.ndarray) -> np.ndarray:
        return np.zeros(len(points_a), bool)


Truth = Homography | Pose | Unrelated


def pose_error(rotation: np.ndarray, translation: np.ndarray, a_to_b: np.ndarray) -> float:
    """The larger of the rotation angle and the sign-free translation angle to a true 4 x 4 pose, in degrees."""
    true_rotation, true_translation = a_to_b[:3, :3], a_to_b[:3, 3]
    lengths = np.linalg.norm(translation) * np.linalg.norm(true_translation)
    if not lengths:
        return np.inf
    cosines = (np.trace(rotation.T @ true_rotation) - 1) / 2, abs(translation @ true_translation) / lengths
    return _finite(np.degrees(np.arccos(np.clip(cosines, -1, 1))).max())


def _epipolar_options(seed: int) -> dict[str, Any]:
    return {
        "max_epipolar_error": EPIPOLAR_THRESHOLD_PX,
        "min_iterations": MIN_EPIPOLAR_ITERATIONS,
        "max_iterations": MAX_ITERATIONS,
        "seed": seed,
    }


def _camera(K: np.ndarray) -> dict[str, Any]:
    return {"model": "PINHOLE", "width": 0, "height": 0, "params": [K[0, 0], K[1, 1], K[0, 2], K[1, 2]]}


def _homogeneous(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points))])


def _finite(error: float) -> float:
    return float(error) if np.isfinite(error) else np.inf
