"""hloc's feature, match and pair files."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import h5py
import numpy as np

from s3match.sfm.tracks import Link, Pair, Scene

log = logging.getLogger(__name__)
FILES = FEATURES, MATCHES, PAIRS = "features.h5", "matches.h5", "pairs.txt"


def write_hloc(folder: Path, scene: Scene, scores: Iterable[np.ndarray], links: Mapping[Pair, Link]) -> None:
    """`scores` are those of each photo's keypoints."""
    names = [photo.name for photo in scene.photos]
    groups: dict[str, str] = {}
    for name in names:
        if (other := groups.setdefault(name.replace("/", "-"), name)) != name:
            raise ValueError(f"hloc cannot tell {name} from {other}: rename one of them")
    if spaced := [name for name in names if len(name.split()) > 1]:
        log.warning("hloc splits the lines of %s at spaces, so it will misread names such as %s", PAIRS, spaced[0])
    flat = list(groups)
    with h5py.File(folder / FEATURES, "w") as file:
        for photo, keypoints, quality in zip(scene.photos, scene.keypoints, scores, strict=True):
            group = file.create_group(photo.name)
            group["keypoints"], group["scores"] = keypoints.astype(np.float32), quality.astype(np.float32)
            group["image_size"] = np.array(photo.size)
            group["keypoints"].attrs["uncertainty"] = photo.pixel
    with h5py.File(folder / MATCHES, "w") as file:
        for (a, b), matches in scene.matches.items():
            count, link = len(scene.keypoints[a]), links[a, b]
            partners, confidence = np.full(count, -1, np.int32), np.zeros(count, np.float32)
            partners[matches[:, 0]], confidence[link.indices[:, 0]] = matches[:, 1], link.scores
            group = file.create_group(f"{flat[a]}/{flat[b]}")
            group["matches0"], group["matching_scores0"] = partners, confidence * (partners >= 0)
    (folder / PAIRS).write_text("".join(f"{names[a]} {names[b]}\n" for a, b in scene.matches), "utf-8")
