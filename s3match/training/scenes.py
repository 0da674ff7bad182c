"""Synthetic scenes for SCGM: two views of a photo with parallax, occlusion, repetition and moving parts."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from s3match.training.views import Distortion, random_homographies, random_region, relight, smooth_field, to_grey, warp

DISTORTIONS = (
    Distortion(zoom=1.2, turn=8, stretch=1.4, shift=0.2),
    Distortion(zoom=1.5, turn=15, stretch=2.0, shift=0.27),
    Distortion(zoom=1.8, turn=25, stretch=2.4, shift=0.2),
)
UNRELATED, TILED, FLAT, MOVING, OCCLUDED = 0.12, 0.35, 0.15, 0.2, 0.4  # shares of the scenes
STEEPEST = 0.45  # px of disparity a px, on a wall


class Scene(NamedTuple):
    a: np.ndarray  # (S, S) uint8
    b: np.ndarray
    b_to_a: np.ndarray  # (S, S, 2) where each pixel of b lies in a; NaN if nowhere
    zoom: float  # px of a for each px of b


def _tiled(rng: Generator, photo: np.ndarray) -> np.ndarray:
    """The photo with one tile repeated over a few grids, each of its own width, like windows on several walls."""
    shape, walls = np.array(photo.shape[:2]), rng.integers(1, 4)
    photo, likeness = photo.copy(), rng.uniform(0.8, 0.99)
    tall, wide = np.maximum(1, shape * rng.uniform(0.08, 0.3, 2) / walls**0.5).astype(int)
    top, left = rng.integers(shape - [tall, wide] + 1)
    tile = photo[top : top + tall, left : left + wide].copy()
    for _ in range(walls):
        squeezed = cv2.resize(tile, (max(1, int(wide * rng.uniform(0.6, 1.4))), tall), interpolation=cv2.INTER_AREA)
        counts = np.maximum(1, shape * rng.uniform(0.3, 0.9, 2) / [1, walls**0.5] // squeezed.shape[:2]).astype(int)
        tiles = np.tile(squeezed, (*counts, 1))
        top, left = rng.integers(shape - tiles.shape[:2] + 1)
        wall = np.s_[top : top + tiles.shape[0], left : left + tiles.shape[1]]
        photo[wall] = cv2.addWeighted(tiles, likeness, photo[wall], 1 - likeness, 0)
    return photo


def _parallax(rng: Generator, pixels: np.ndarray) -> np.ndarray:
    """Displacements (S, S, 2) of planes and relief at several depths, all along the lines through one epipole."""
    size = len(pixels)
    centred = pixels / size - 0.5
    disparity = smooth_field(rng, size, int(rng.integers(3, 14))) * 6 * rng.random() ** 2
    if rng.random() < 0.6:  # a corner between two walls
        across = centred[..., 0] + centred[..., 1] * rng.normal(0, 0.3) + rng.normal(0, 0.2)
        disparity += (np.abs(across) - 0.2) * rng.uniform(-STEEPEST, STEEPEST) * size
    if rng.random() < 0.4:  # a floor
        disparity += (centred[..., 1] - rng.uniform(-0.1, 0.3)).clip(0) * rng.normal(0, 0.6) * size
    for _ in range(rng.integers(0, 5)):
        plane = centred @ rng.normal(0, 0.07, 2) + rng.normal(0, 0.04)
        disparity += random_region(rng, size, rng.uniform(0.08, 0.4)) * plane * size
    angle = rng.normal(0, 0.5)
    along = np.array([np.cos(angle), np.sin(angle)]) + centred * rng.normal(0, 0.5)
    displacement = along * disparity[..., None]
    if rng.random() < MOVING:
        displacement[random_region(rng, size, rng.uniform(0.04, 0.25))] += (
            rng.normal(0, rng.choice([0.05, 0.35]), 2) * size
        )
    return displacement.astype(np.float32)


def random_scene(rng: Generator, photo: np.ndarray, others: list[np.ndarray], size: int) -> Scene:
    """Two `others` hide parts of the two views."""
    photo = _tiled(rng, photo) if rng.random() < TILED else photo
    most = DISTORTIONS[rng.integers(len(DISTORTIONS))]
    to_a, to_b = random_homographies(rng, photo.shape, size, most)
    pixels = np.indices((size, size), np.float32)[::-1].transpose(1, 2, 0).copy()
    moved = pixels if rng.random() < FLAT else pixels + _parallax(rng, pixels)
    source = cv2.perspectiveTransform(moved, np.linalg.inv(to_b))
    b_to_a = cv2.perspectiveTransform(source, to_a)
    shifted = cv2.remap(photo, source[..., 0], source[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT_101)
    views = [warp(rng, photo, to_a, size), to_grey(rng, shifted)]
    hidden = [np.full((size, size), side and rng.random() < UNRELATED, bool) for side in (False, True)]
    for side, other in enumerate(others):
        if rng.random() < OCCLUDED:
            hidden[side] |= random_region(rng, size, rng.uniform(0.1, 0.7))
        cover = warp(rng, other, random_homographies(rng, other.shape, size, DISTORTIONS[0])[0], size)
        # A faint second exposure stands for the changes of appearance that a warp cannot make.
        ghost = 0.45 * rng.random() ** 2
        view = np.where(hidden[side], cover, cv2.addWeighted(views[side], 1 - ghost, cover[::-1], ghost, 0))
        views[side] = (relight(rng, view) * 255).round().astype(np.uint8)
    visible = cv2.remap((~hidden[0]).view(np.uint8), b_to_a[..., 0], b_to_a[..., 1], cv2.INTER_NEAREST)
    b_to_a[hidden[1] | (visible == 0)] = np.nan
    steps = cv2.perspectiveTransform(np.array([[[0.0, 0], [1, 0], [0, 1]]]) + size / 2, to_a @ np.linalg.inv(to_b))[0]
    return Scene(views[0], views[1], b_to_a, float(abs(np.linalg.det(steps[1:] - steps[0])) ** 0.5))
