"""Time and memory of everything before mapping, for growing sets of distinct images.

Each photo under PHOTOS gives ten overlapping views, each with its own crop, tilt and exposure.
Other arguments go to `s3match export`.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from eval import commands, report
from eval.report import Cell
from eval.scaling import measure
from eval.views import corners, read_rgb, size_of, write_rgb

VIEWS = 10  # of each photo
SIZE = (640, 480)
CROP, JITTER = 0.7, 0.04  # of a photo's sides
HEADER = ("Images", "Seconds", "ms an image", "Peak MB", "Work")


def write_views(photos: Sequence[Path], count: int, folder: Path) -> None:
    rng, target = np.random.default_rng(0), corners(SIZE).astype(np.float32)
    for number, photo in enumerate(rng.permutation(len(photos))[: -(-count // VIEWS)].tolist()):
        image = read_rgb(photos[photo])
        for view in range(min(VIEWS, count - number * VIEWS)):
            shares = CROP * target / SIZE + rng.uniform(JITTER, 1 - CROP - JITTER, 2)
            source = (shares + rng.uniform(-JITTER, JITTER, (4, 2))) * size_of(image)
            warped = cv2.warpPerspective(image, cv2.getPerspectiveTransform(source.astype(np.float32), target), SIZE)
            write_rgb(folder / f"{number}-{view}.jpg", cv2.convertScaleAbs(warped, alpha=rng.uniform(0.8, 1.1)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--counts", nargs="+", type=commands.positive, default=[100, 1000])
    options, extra = parser.parse_known_args(arguments)
    photos, rows = sorted(options.photos.rglob("*.jpg")), list[list[Cell]]()
    if len(photos) * VIEWS < max(options.counts):
        raise ValueError(f"{options.photos} has {len(photos)} JPEGs, too few for {max(options.counts)} views")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as images, tempfile.TemporaryDirectory() as out:
            write_views(photos, count, Path(images))
            run = measure(sys.executable, "-m", "s3match", "export", images, out, *extra)
        rows.append([count, run.seconds, round(1000 * run.seconds / count), run.peak_mb, run.output.splitlines()[0]])
    print(report.table(HEADER, rows))


if __name__ == "__main__":
    commands.launch(main)
