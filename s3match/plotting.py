"""A picture of matches."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from s3match.coordinates import scaling
from s3match.storage import FilePath, atomic

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".pdf", ".svg")
PANEL = (900, 600)  # px, the most that each image takes
GAP = 10  # px
LINES = 60
DPI = 100


class Backdrop(NamedTuple):
    """What a plot shows of an image."""

    size: tuple[int, int]  # width and height of the upright original
    grey: np.ndarray  # (h, w) uint8, or the bytes (n,) of its JPEG

    def compressed(self) -> Backdrop:
        """A tenth of the memory, for long lists of results."""
        return self._replace(grey=cv2.imencode(".jpg", self.grey, [cv2.IMWRITE_JPEG_QUALITY, 70])[1].ravel())

    def pixels(self) -> np.ndarray:
        return self.grey if self.grey.ndim == 2 else np.asarray(cv2.imdecode(self.grey, cv2.IMREAD_GRAYSCALE))


def plot_format(path: FilePath) -> str:
    suffix = Path(path).suffix.lower() or ".png"
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} should end in one of {', '.join(SUFFIXES)}")
    return suffix[1:]


def plot_matches(a: Backdrop, points_a: np.ndarray, b: Backdrop, points_b: np.ndarray, path: FilePath) -> None:
    """Every match is a dot of one colour in both images, and a sample of them are joined by lines."""
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    file_format, count = plot_format(path), len(points_a)
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    left, bottom, ends = 0.0, 1.0, []
    for image, points in (a, points_a), (b, points_b):
        zoom = min(np.divide(PANEL, image.size))
        width, height = np.multiply(image.size, zoom)
        extent = (left - 0.5, left + width - 0.5, height - 0.5, -0.5)
        axes.imshow(image.pixels(), "gray", vmin=0, vmax=255, extent=extent)
        ends.append(points * zoom + scaling(zoom, zoom)[:2, 2] + [left, 0])
        left, bottom = left + width + GAP, max(bottom, height)
    colours = colormaps["turbo"](np.argsort(np.argsort(points_a @ [1, 0.5])) / max(1, count))
    shown = np.random.default_rng(0).permutation(count)[:LINES]
    axes.add_collection(
        LineCollection(list(np.stack(ends, 1)[shown]), colors=colours[shown], linewidths=0.6, alpha=0.8)
    )
    for points in ends:
        axes.scatter(points[:, 0], points[:, 1], s=5, c=colours, linewidths=0)
    axes.text(8, 8, f"{count} matches", color="white", va="top", backgroundcolor="#000000a0")
    axes.set(xlim=(-0.5, left - GAP - 0.5), ylim=(bottom - 0.5, -0.5))
    axes.set_axis_off()
    figure.set_size_inches((left - GAP) / DPI, bottom / DPI)
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=DPI, format=file_format)
