"""Whether the photos were taken from different places. Without that, a mapper can still invent a flat model."""

import numpy as np
import pycolmap

from s3match.sfm.database import Geometries
from s3match.sfm.tracks import Scene

Kind = pycolmap.TwoViewGeometryConfiguration
FOCALS = np.geomspace(0.3, 5, 64)  # of the longer side
STILL = 0.02  # the camera's move, as a share of its distance from the plane


def flat_share(geometries: Geometries) -> float:
    """Of the pairs, those that a homography explains: they show a plane, or are from one spot."""
    flat = [Kind(geometry.config) in (Kind.PLANAR_OR_PANORAMIC, Kind.WATERMARK) for geometry in geometries.values()]
    return sum(flat) / max(1, len(flat))


def _least_move(homography: np.ndarray, size_a: tuple[int, int], size_b: tuple[int, int]) -> float:
    """Under any focal lengths. A calibrated homography stretches by about the move, and a turn alone does not."""
    centred_a, centred_b = (np.array([[1, 0, w / 2], [0, 1, h / 2], [0, 0, 1]]) for w, h in (size_a, size_b))
    turns = np.tile(np.linalg.solve(centred_b, homography @ centred_a), (len(FOCALS), 1, 1))
    turns[:, :, :2] *= FOCALS[:, None, None] * max(size_a)
    rows = np.linalg.norm(turns, axis=2)
    turns[:, 2] *= (rows[:, :2].mean(1) / rows[:, 2])[:, None]  # b's focal length
    return float(np.linalg.cond(turns).min() - 1)


def from_one_spot(geometries: Geometries, scene: Scene) -> bool:
    return flat_share(geometries) == 1 and all(
        _least_move(np.asarray(geometry.H), scene.photos[a].size, scene.photos[b].size) < STILL
        for (a, b), geometry in geometries.items()
    )
