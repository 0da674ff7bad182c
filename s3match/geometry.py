"""Robust two-view geometry from matches, by PoseLib."""

from dataclasses import dataclass

import numpy as np
import poselib
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Model:
    matrix: np.ndarray  # (3, 3)
    inliers: np.ndarray  # (K,) bool


@dataclass(frozen=True, eq=False)
class Pose:
    """A point x in camera a's frame is rotation @ x + translation in camera b's."""

    rotation: np.ndarray  # (3, 3)
    translation: np.ndarray  # (3,) of unit length
    inliers: np.ndarray  # (K,) bool


def _options(name: str, threshold: float) -> dict[str, float]:
    if not 0 < threshold < np.inf:
        raise ValueError(f"the threshold must be a positive number of px, not {threshold!r}")
    return {name: float(threshold), "min_iterations": 300, "max_iterations": 5000}


def _model(matrix: np.ndarray, info: dict, sample: int) -> Model | None:
    """Any minimal sample fits its own model, so a model needs more inliers than that."""
    if info["num_inliers"] <= sample or not np.isfinite(matrix).all() or not matrix.any():
        return None
    return Model(matrix, np.array(info["inliers"], bool))


def homography(points_a: np.ndarray, points_b: np.ndarray, threshold: float) -> Model | None:
    options = _options("max_reproj_error", threshold)
    if len(points_a) <= 4:
        return None
    matrix, info = poselib.estimate_homography(points_a.astype(float), points_b.astype(float), options)
    return _model(matrix / (matrix[2, 2] or 1), info, 4)


def fundamental(points_a: np.ndarray, points_b: np.ndarray, threshold: float) -> Model | None:
    options = _options("max_epipolar_error", threshold)
    if len(points_a) <= 7:
        return None
    matrix, info = poselib.estimate_fundamental(points_a.astype(float), points_b.astype(float), options)
    return _model(matrix, info, 7)


def _calibrated(points: np.ndarray, intrinsics: ArrayLike, name: str) -> tuple[np.ndarray, dict[str, object]]:
    """The points without skew, which PoseLib's cameras lack, and their camera."""
    fault = f"{name} must be a 3 x 3 matrix [[fx, s, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"
    try:
        (fx, skew, cx), (zero, fy, cy), last = k = np.asarray(intrinsics, float).squeeze()
    except (TypeError, ValueError) as error:
        raise ValueError(fault) from error
    if k.ndim != 2 or not np.isfinite(k).all() or min(fx, fy) <= 0 or not np.allclose([zero, *last], [0, 0, 0, 1]):
        raise ValueError(fault)
    camera = {"model": "PINHOLE", "width": 0, "height": 0, "params": [fx, fy, cx, cy]}
    return points - (points[:, 1:] - cy) * np.array([skew / fy, 0]), camera


def relative_pose(
    points_a: np.ndarray, points_b: np.ndarray, K_a: ArrayLike, K_b: ArrayLike, threshold: float
) -> Pose | None:
    (points_a, camera_a), (points_b, camera_b) = _calibrated(points_a, K_a, "K_a"), _calibrated(points_b, K_b, "K_b")
    options = _options("max_epipolar_error", threshold)
    if len(points_a) <= 5:
        return None
    pose, info = poselib.estimate_relative_pose(points_a, points_b, camera_a, camera_b, options)
    model = _model(pose.R, info, 5)
    return model and Pose(model.matrix, pose.t / (np.linalg.norm(pose.t) or 1), model.inliers)
