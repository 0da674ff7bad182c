"""The jobs that `eval.scaling` runs in fresh processes, on a synthetic pair with a known warp."""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import s3match
from eval.truth import Homography
from eval.views import Size, corners, stored_size, write_rgb

CORNER_SHIFTS = np.array([[0.06, 0.03], [-0.02, 0.08], [-0.07, -0.04], [0.03, -0.06]])  # of the image's size
SMALLEST_SHAPE_PX = 3
MAX_SHAPES = 200_000  # of one size


def texture(size: Size, seed: int = 0) -> np.ndarray:
    """Overlapping triangles of every size, so that there is detail at any resolution, as in a photo."""
    rng, image = np.random.default_rng(seed), np.full((size[1], size[0], 3), 128, np.uint8)
    radius = min(size) / 3
    while radius >= SMALLEST_SHAPE_PX:
        count = min(MAX_SHAPES, round(0.4 * size[0] * size[1] / radius**2))
        triangles = rng.uniform(0, size, (count, 1, 2)) + rng.uniform(-radius, radius, (count, 3, 2))
        for triangle, colour in zip(triangles.astype(np.int32), rng.integers(0, 256, (count, 3)).tolist(), strict=True):
            cv2.fillConvexPoly(image, triangle, colour, cv2.LINE_AA)
        radius /= 2
    return cv2.GaussianBlur(image, (0, 0), 0.7)


def known_warp(size: Size) -> np.ndarray:
    before, after = corners(size), corners(size) + CORNER_SHIFTS * size
    return cv2.getPerspectiveTransform(before.astype(np.float32), after.astype(np.float32))


def write(folder: Path, megapixels: float) -> None:
    """`a.jpg`, and `b.jpg` under `known_warp`, at 4:3."""
    size = round(1000 * (megapixels * 4 / 3) ** 0.5), round(1000 * (megapixels * 3 / 4) ** 0.5)
    image = texture(size)
    folder.mkdir(parents=True)
    write_rgb(folder / "a.jpg", image)
    write_rgb(folder / "b.jpg", cv2.warpPerspective(image, known_warp(size), size))


def match(folder: Path, pairs: int | None, **settings: Any) -> dict[str, Any]:
    """Matches the files twice, or with `match_many` that many distinct copies of them. Times include decoding."""
    matcher, a, b = s3match.Matcher(**settings), folder / "a.jpg", folder / "b.jpg"
    size, milliseconds = stored_size(a), []
    copies = [(_copy(a, number), _copy(b, number)) for number in range(pairs or 0)]
    for _ in range(2):
        start = time.perf_counter()
        found = list(matcher.match_many(copies))[-1] if copies else matcher.match(a, b)
        milliseconds.append(1000 * (time.perf_counter() - start))
    return {
        "size": f"{size[0]} × {size[1]}",
        "first_ms": milliseconds[0],
        "next_ms": milliseconds[1],
        "matches": len(found.points_a),
        "error_px": Homography(known_warp(size), size, size).error(found.points_a, found.points_b, seed=0),
    }


def _copy(path: Path, number: int) -> Path:
    """A file of its own, or `match_many` would extract the image only once."""
    return Path(shutil.copy(path, path.with_stem(f"{path.stem}{number}")))


if __name__ == "__main__":
    task, where, argument = sys.argv[1:]
    if task == "write":
        write(Path(where), float(argument))
    else:
        print(json.dumps(match(Path(where), **json.loads(argument))))
