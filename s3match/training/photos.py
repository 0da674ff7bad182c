"""A folder of photos, held in memory at training size."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from s3match.decoding import PHOTO_SUFFIXES
from s3match.images import read_rgb

LONGEST_SIDE = 1024  # px
SHORTEST_SIDE = 32  # px
MEMORY = 4 * 2**30  # bytes of pixels; a larger folder contributes a random sample
HELD_OUT = 24  # photos at most, and a tenth of the folder


def load_photos(folder: Path, seed: int, exclude: Sequence[str] = ()) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """RGB photos for training and for validation, from any depth of `folder` but subfolders named in `exclude`."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder of photos")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in PHOTO_SUFFIXES
        and not any(part in exclude or part.startswith(".") for part in path.relative_to(folder).parts)
    )
    photos, held = [], 0
    for index in tqdm(np.random.default_rng(seed).permutation(len(paths)), "reading", unit="photo", leave=False):
        try:
            photo = read_rgb(paths[index])
        except (ValueError, OSError) as error:
            tqdm.write(f"skipped: {error}")
            continue
        scale = min(1.0, LONGEST_SIDE / max(photo.shape))
        if min(photo.shape[:2]) * scale < SHORTEST_SIDE:
            tqdm.write(f"skipped: {paths[index]} is too small or too thin")
            continue
        photos.append(cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
        held += photos[-1].nbytes
        if held > MEMORY:
            tqdm.write(f"using a random {len(photos)} of {len(paths)} photos, to bound memory")
            break
    if not photos:
        raise ValueError(f"{folder} holds no readable photos")
    count = min(HELD_OUT, len(photos) // 10)
    return photos[count:], photos[:count] or photos
