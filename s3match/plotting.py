"""A picture of matches."""

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from s3match.coordinates import scaling, transform
from s3match.features import Features
from s3match.matches import Matches
from s3match.storage import FilePath, atomic

PANEL = (900, 600)  # px, the most that each image takes
GAP = 10  # px
LINES = 60
DPI = 100


def plot_matches(matches: Matches, a: Features, b: Features, path: FilePath) -> None:
    """Every match is a dot of one colour in both images, and a sample of them are joined by lines."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    left, bottom, ends = 0.0, 1.0, []
    for features, points in (a, matches.points_a), (b, matches.points_b):
        zoom = min(np.divide(PANEL, features.size))
        width, height = np.multiply(features.size, zoom)
        extent = (left - 0.5, left + width - 0.5, height - 0.5, -0.5)
        axes.imshow(features.grey.numpy(force=True), "gray", vmin=0, vmax=255, extent=extent)
        ends.append(transform(scaling(zoom, zoom), torch.from_numpy(points)).numpy() + [left, 0])
        left, bottom = left + width + GAP, max(bottom, height)
    colours = colormaps["turbo"](np.argsort(np.argsort(matches.points_a @ [1, 0.5])) / max(1, len(matches)))
    shown = np.random.default_rng(0).permutation(len(matches))[:LINES]
    axes.add_collection(
        LineCollection(list(np.stack(ends, 1)[shown]), colors=colours[shown], linewidths=0.6, alpha=0.8)
    )
    for points in ends:
        axes.scatter(*points.T, s=5, c=colours, linewidths=0)
    axes.text(8, 8, f"{len(matches)} matches", color="white", va="top", backgroundcolor="#000000a0")
    axes.set(xlim=(-0.5, left - GAP - 0.5), ylim=(bottom - 0.5, -0.5))
    axes.set_axis_off()
    figure.set_size_inches((left - GAP) / DPI, bottom / DPI)
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=DPI, format=temporary.suffix[1:] or "png")
