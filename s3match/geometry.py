"""Robust two-view geometry from matches, by PoseLib."""

from dataclasses import dataclass

import numpy as np
import poselib
from numpy.typing import ArrayLike

SAMPLES = (300, 5000)  # the fewest and the most that RANSAC draws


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


def _options(name: str, threshold: float, samples: tuple[int, int] = SAMPLES) -> dict[str, float]:
    if not 0 < threshold < np.inf:
        raise ValueError(f"the threshold must be a positive number of px, not {threshold!r}")
    return {name: float(threshold), "min_iterations": samples[0], "max_iterations": samples[1]}


def _model(matrix: np.ndarray, info: dict, sample: int, points: np.ndarray, threshold: float) -> Model | None:
    """None unless the inliers determine it: any minimal sample fits its own model, and points on a line fit many."""
    if info["num_inliers"] <= sample or not np.isfinite(matrix).all() or not matrix.any():
        return None
    inliers = np.array(info["inliers"], bool)
    return Model(matrix, inliers) if np.linalg.eigvalsh(np.cov(points[inliers].T))[0] > (threshold / 2) ** 2 else None


def homography(points_a: np.ndarray, points_b: np.ndarray, threshold: float) -> Model | None:
    options = _options("max_reproj_error", threshold)
    if len(points_a) <= 4:
        return None
    matrix, info = poselib.estimate_homography(points_a.astype(float), points_b.astype(float), options)
    return _model(matrix / (matrix[2, 2] or 1), info, 4, points_a, threshold)


def fundamental(
    points_a: np.ndarray, points_b: np.ndarray, threshold: float, samples: tuple[int, int] = SAMPLES
) -> Model | None:
    options = _options("max_epipolar_error", threshold, samples)
    if len(points_a) <= 7:
        return None
    matrix, info = poselib.estimate_fundamental(points_a.astype(float), points_b.astype(float), options)
    return _model(matrix, info, 7, points_a, threshold)


def _calibrated(points: np.ndarray, intrinsics: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The points and intrinsics without skew, which PoseLib's cameras lack."""
    fault = f"{name} must be a 3 x 3 matrix [[fx, s, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy"
    try:
        (fx, skew, cx), (zero, fy, cy), last = k = np.asarray(intrinsics, float).squeeze()
    except (TypeError, ValueError) as error:
        raise ValueError(fault) from error
    if k.ndim != 2 or not np.isfinite(k).all() or min(fx, fy) <= 0 or not np.allclose([zero, *last], [0, 0, 0, 1]):
        raise ValueError(fault)
    return points - (points[:, 1:] - cy) * np.array([skew / fy, 0]), np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _camera(k: np.ndarray) -> dict[str, object]:
    return {"model": "PINHOLE", "width": 0, "height": 0, "params": [k[0, 0], k[1, 1], k[0, 2], k[1, 2]]}


def relative_pose(
    points_a: np.ndarray, points_b: np.ndarray, K_a: ArrayLike, K_b: ArrayLike, threshold: float
) -> Pose | None:
    (points_a, k_a), (points_b, k_b) = _calibrated(points_a, K_a, "K_a"), _calibrated(points_b, K_b, "K_b")
    options = _options("max_epipolar_error", threshold)
    if len(points_a) <= 5:
        return None
    pose, info = poselib.estimate_relative_pose(points_a, points_b, _camera(k_a), _camera(k_b), options)
    if (model := _model(pose.R, info, 5, points_a, threshold)) is None:
        return None
    turned = np.column_stack([points_a, np.ones(len(points_a))]) @ (k_b @ pose.R @ np.linalg.inv(k_a)).T
    parallax = np.linalg.norm(turned[:, :2] - points_b * turned[:, 2:], axis=1) > np.abs(turned[:, 2]) * threshold / 2
    if (parallax & model.inliers).sum() <= 5:  # the camera only turned, so any translation would fit
        return None
    return Pose(model.matrix, pose.t / np.linalg.norm(pose.t), model.inliers)
