"""Random views of a photo, each with its own homography and lighting. The homographies are the only supervision."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

LAYERED, MOVING = 0.6, 0.3  # share of pairs with a foreground; share of those in which it moves on its own
SLANTED = 0.6  # share of foregrounds that also turn and shear


@dataclass(frozen=True)
class Distortion:
    """The most by which each of two views departs from their common frame."""

    zoom: float = 1.45
    turn: float = 20.0  # degrees
    stretch: float = 1.7
    perspective: float = 0.35  # change of depth across the view
    shift: float = 0.18  # of the view's side


def _rotation(degrees: float) -> np.ndarray:
    return np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, 1), [0, 0, 1]])


def _translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def _factor(rng: Generator, most: float) -> float:
    return float(most ** rng.uniform(-1, 1))


def random_homographies(rng: Generator, shape: tuple[int, ...], size: int, most: Distortion) -> np.ndarray:
    """Two maps (2, 3, 3) from a photo to square views that overlap, mostly by about a half."""
    height, width = shape[:2]
    zoom = 0.9 * _factor(rng, 1.35) * max(1.0, 1.2 * size / min(height, width))
    margin = min(0.6 * size / zoom, height / 2, width / 2)
    centre = rng.uniform([margin, margin], [width - margin, height - margin])
    common = np.diag([zoom * rng.choice([-1, 1]), zoom, 1]) @ _translation(*-centre)
    if rng.random() < 0.15:
        common = _rotation(rng.uniform(0, 360)) @ common
    # Views are moved well apart, or the network learns position from the padding.
    shift = rng.uniform(-1, 1, 2) * most.shift * size * (2 if rng.random() < 0.15 else 1)
    homographies = []
    for side in (-0.7, 0.7):
        # Cameras mostly move sideways, which foreshortens near the horizontal.
        axis = _rotation(rng.normal(0, 25) if rng.random() < 0.6 else rng.uniform(0, 180))
        stretch, own_zoom = _factor(rng, most.stretch) ** 0.5, _factor(rng, most.zoom)
        view = axis.T @ np.diag([stretch * own_zoom, 1 / stretch * own_zoom, 1]) @ axis
        view = _rotation(rng.uniform(-1, 1) * most.turn * rng.choice([0.3, 1, 1])) @ view
        tilt = np.eye(3)
        tilt[2, :2] = rng.uniform(-1, 1, 2) * most.perspective / size
        homographies.append(_translation(size / 2, size / 2) @ tilt @ view @ _translation(*side * shift) @ common)
    return np.stack(homographies)


def warp(rng: Generator, photo: np.ndarray, homography: np.ndarray, size: int) -> np.ndarray:
    """A grey view (size, size) in 0-1. The photo is mirrored at its edges."""
    if abs(np.linalg.det(homography[:2, :2] / homography[2, 2])) < 0.45 and rng.random() < 0.8:
        photo = cv2.GaussianBlur(photo, (3, 3), 0.7)
    return to_grey(rng, cv2.warpPerspective(photo, homography, (size, size), borderMode=cv2.BORDER_REFLECT_101))


def to_grey(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """In 0-1, with a random weighting of the colours."""
    return cv2.transform(colour.astype(np.float32), rng.dirichlet([2.0, 3.5, 1.5])[None] / 255)


def smooth_field(rng: Generator, size: int, cells: int) -> np.ndarray:
    return cv2.resize(rng.standard_normal((cells, cells), np.float32), (size, size), interpolation=cv2.INTER_CUBIC)


def random_region(rng: Generator, size: int, share: float) -> np.ndarray:
    """A blob or a half plane that covers this share of a view."""
    field = smooth_field(rng, size, int(rng.integers(2, 7)))
    return field < np.quantile(field[::8, ::8], share)


def relight(rng: Generator, view: np.ndarray) -> np.ndarray:
    """Shading, shadows, exposure, blur, noise and compression."""
    size = len(view)
    light = smooth_field(rng, size, int(rng.integers(2, 7))) * rng.uniform(0, 0.35)
    if rng.random() < 0.4:
        edge = smooth_field(rng, size, int(rng.integers(3, 14))) - rng.uniform(0, 1)
        light -= np.clip(edge * rng.uniform(4, 40), 0, 1) * rng.uniform(0.2, 1.0)
    view = cv2.pow(np.clip(view * np.exp(light + rng.uniform(-0.4, 0.3)), 1e-4, 1), _factor(rng, 1.8))
    if rng.random() < 0.25:
        view = view.mean() + (view - view.mean()) * rng.uniform(0.3, 1)
    blur = rng.random()
    if blur < 0.25:
        view = cv2.GaussianBlur(view, (0, 0), rng.uniform(0.4, 1.6))
    elif blur < 0.37:
        x, y = (int(step) for step in rng.integers(-4, 5, 2))
        streak = cv2.line(np.zeros((9, 9), np.float32), (4 - x, 4 - y), (4 + x, 4 + y), (1.0,))
        streak = np.add(streak, streak[::-1, ::-1])  # symmetric, so that the blur moves nothing
        view = cv2.filter2D(view, -1, streak / streak.sum())
    elif blur < 0.5:
        view = view + (view - cv2.GaussianBlur(view, (0, 0), 1.0)) * rng.uniform(0, 1.5)
    view = view + (rng.random(view.shape, np.float32) - 0.5) * 0.09 * rng.random() ** 3
    pixels = (np.clip(view, 0, 1) * 255 + 0.5).astype(np.uint8)
    if rng.random() < 0.3:
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))])[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
    return pixels.astype(np.float32) / 255


def _slant(rng: Generator) -> np.ndarray:
    """How one surface differs from another when the camera circles them: a floor turns and shears, unlike a wall."""
    amount = rng.uniform(-1, 1) * (rng.random() < SLANTED)
    shear = np.array([[_factor(rng, 1 + 0.4 * abs(amount)), amount * rng.uniform(0, 0.6), 0], [0, 1, 0], [0, 0, 1]])
    return _rotation(amount * rng.uniform(0, 35)) @ shear


class Pair(NamedTuple):
    views: np.ndarray  # (2, S, S) in 0-1
    foreground: np.ndarray  # (2, S, S) bool
    a_to_b: np.ndarray  # (2, 3, 3) of the background and of the foreground


def random_pair(rng: Generator, photo: np.ndarray, front: np.ndarray, size: int, most: Distortion) -> Pair:
    """Two views of an RGB photo. Most have a piece of `front` before it, with parallax or a motion of its own."""
    to_a, to_b = random_homographies(rng, photo.shape, size, most)
    views = np.stack([warp(rng, photo, homography, size) for homography in (to_a, to_b)])
    a_to_b, foreground = np.stack([to_b @ np.linalg.inv(to_a)] * 2), np.zeros((2, size, size), bool)
    if rng.random() < LAYERED:
        to_a, to_b = random_homographies(rng, front.shape, size, most)
        if rng.random() < MOVING:
            to_b = _translation(*rng.normal(0, 0.2 * size, 2)) @ to_b
        else:
            to_b = _translation(*rng.normal(0, [0.09 * size, 0.04 * size])) @ a_to_b[0] @ to_a
        to_b = _translation(size / 2, size / 2) @ _slant(rng) @ _translation(-size / 2, -size / 2) @ to_b
        a_to_b[1] = to_b @ np.linalg.inv(to_a)
        foreground[0] = random_region(rng, size, rng.uniform(0.08, 0.45))
        foreground[1] = cv2.warpPerspective(foreground[0].view(np.uint8), a_to_b[1], (size, size))
        for view, covered, homography in zip(views, foreground, (to_a, to_b), strict=True):
            share = cv2.blur(covered.astype(np.float32), (3, 3))
            view += share * (warp(rng, front, homography, size) - view)
    return Pair(np.stack([relight(rng, view) for view in views]), foreground, a_to_b.astype(np.float32))
