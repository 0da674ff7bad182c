"""Images as a method receives them: decoded, resized by the protocol, and perhaps turned or shrunk."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height


def transform(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (N, 2) under a 3 x 3 homography."""
    mapped = points @ matrix[:, :2].T + matrix[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return mapped[:, :2] / mapped[:, 2:]


def corners(size: Size) -> np.ndarray:
    """The centres of the four corner pixels, clockwise from the first."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (np.array(size) - 1.0)


def inside(points: np.ndarray, size: Size) -> np.ndarray:
    return ((points >= -0.5) & (points <= np.array(size) - 0.5)).all(axis=1)


def size_of(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def resizing(old: Size, new: Size) -> np.ndarray:
    """The 3 x 3 map of a resize, with the first pixel centred on (0, 0) in both frames."""
    x, y = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    shrinks = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


def turning(size: Size, degrees: float) -> tuple[np.ndarray, Size]:
    """The 3 x 3 map of an anticlockwise turn, and the canvas that holds all of the turned image."""
    matrix = np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, 1), [0, 0, 1]])
    turned = transform(matrix, corners(size))
    matrix[:2, 2] = -turned.min(axis=0)
    width, height = np.ceil(np.ptp(turned, axis=0).round(6)).astype(int) + 1
    return matrix, (int(width), int(height))


def read_rgb(path: Path) -> np.ndarray:
    """The stored pixels, (H, W, 3) uint8. Ground truth refers to them, so EXIF orientation is ignored."""
    data = np.fromfile(path, np.uint8)
    image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION) if data.size else None
    if image is None:
        raise ValueError(f"{path} is damaged, or is not an image")
    return image


def write_rgb(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(path, quality=95)


def stored_size(path: Path) -> Size:
    with Image.open(path) as image:
        return image.size


@dataclass(frozen=True)
class View:
    """An image file at `size`, the frame of its ground truth. A turn or a shrink is undone before scoring."""

    path: Path
    size: Size
    degrees: float = 0
    shrink: float = 1

    @classmethod
    def stored(cls, path: Path) -> View:
        return cls(path, stored_size(path))

    def pixels(self) -> np.ndarray:
        image = resize(resize(read_rgb(self.path), self.size), self._shrunk())
        if not self.degrees:
            return image
        matrix, canvas = turning(size_of(image), self.degrees)
        return cv2.warpAffine(image, matrix[:2], canvas)

    def restore(self, points: np.ndarray) -> np.ndarray:
        """Points (N, 2) of `pixels()`, in the frame of the ground truth."""
        shown = turning(self._shrunk(), self.degrees)[0] @ resizing(self.size, self._shrunk())
        return transform(np.linalg.inv(shown), points)

    def _shrunk(self) -> Size:
        return scaled(self.size, 1 / self.shrink)
