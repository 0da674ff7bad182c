"""The work on one image or one pair. A job reads and writes only files, so any thread or machine can run it, twice."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from s3match.decoding import ImageError
from s3match.features import Features
from s3match.geometry import fundamental
from s3match.images import read_rgb
from s3match.matcher import Matcher
from s3match.matches import Matches
from s3match.sfm.photos import Photo
from s3match.sfm.retrieval import SKETCH_KEYPOINTS, overlap_score
from s3match.sfm.tracks import local_maps
from s3match.storage import load_tensors, save_tensors

FORMAT = 1
MIN_INLIERS = 20  # of a pair that is believed
MIN_INLIER_SHARE, PLENTY = 0.75, 200  # wrong matches come in patches, half of which fit some geometry
SAMPLES = (50, 1000)  # of RANSAC; few, as only pairs rich in inliers can pass
EPIPOLAR_ERROR = 3.0  # px at the usual size; it leaves room for lens distortion
THUMBNAIL_SIZE = 480  # px
_loading = threading.Lock()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Recipe:
    """How to build the matchers, and where their results go."""

    folder: Path  # named after the weights and the settings
    preset: str
    device: str | None
    weights: Path | None
    max_keypoints: int | None
    max_size: int | None

    def matcher(self, retry: bool) -> Matcher:
        with _loading:
            return _matcher(self, retry)

    def file(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.safetensors"

    def load(self, kind: str, key: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return load_tensors(self.file(kind, key), kind, FORMAT)

    def save(self, kind: str, key: str, arrays: dict[str, np.ndarray], **about: Any) -> None:
        save_tensors(self.file(kind, key), kind, FORMAT, arrays, about)


@lru_cache(maxsize=2)
def _matcher(recipe: Recipe, retry: bool) -> Matcher:
    """The preset's own matcher, or the brief one of a first try."""
    overrides: dict[str, Any] = {"max_keypoints": recipe.max_keypoints, "max_size": recipe.max_size}
    if not retry:
        overrides |= {"search": 0, "align": False, "growth_rounds": 1}
    return Matcher(recipe.preset, recipe.device, recipe.weights, **overrides)


def photo_key(photo: Photo) -> str:
    return digest(photo.digest)


def extract(recipe: Recipe, photo: Photo) -> str | None:
    """Store the photo's features and its sketch, the little that later stages need. Returns why not, if it fails."""
    matcher = recipe.matcher(retry=True)
    try:
        features, rgb = matcher.extract(photo.path, photo.mask), read_rgb(photo.path)
    except ImageError as error:
        return str(error)
    features.save(recipe.file("features", photo_key(photo)))
    keypoints, shrink = features.keypoints, min(1.0, THUMBNAIL_SIZE / max(features.size))
    x, y = keypoints.round().astype(int).clip(0, np.subtract(features.size, 1)).T
    size = [max(1, round(side * shrink)) for side in features.size]
    small = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    arrays = {
        "keypoints": keypoints,
        "scores": features.scores.astype(np.float16),
        "descriptors": features.descriptors[:SKETCH_KEYPOINTS].astype(np.float16),
        "colours": rgb[y, x],
        "thumbnail": cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])[1],
    }
    recipe.save("sketch", photo_key(photo), arrays, size=features.size)
    return None


def screen(recipe: Recipe, photo: Photo, others: Sequence[Photo]) -> list[float]:
    """How likely each of the others is to overlap the photo, at a hundredth of the cost of matching them."""

    def nodes(of: Photo) -> tuple[torch.Tensor, torch.Tensor]:
        sketch, _ = recipe.load("sketch", photo_key(of))
        return torch.from_numpy(sketch["keypoints"]), torch.from_numpy(sketch["descriptors"]).float()

    own = nodes(photo)
    return [overlap_score(*own, *nodes(other)) for other in others]


def match(recipe: Recipe, key: str, a: Photo, b: Photo, retry: bool) -> None:
    """Store the pair's matches that fit one epipolar geometry, as the fields of a `Link`."""
    features = [Features.load(recipe.file("features", photo_key(photo))) for photo in (a, b)]
    matches = recipe.matcher(retry).match(features[0], features[1])
    kept = _verified(matches, max(a.pixel, b.pixel))
    indices = matches.indices[kept]
    points_a, points_b = a.to_frame(matches.points_a[kept]), b.to_frame(matches.points_b[kept])
    offsets_a = points_a - a.to_frame(features[0].keypoints[indices[:, 0]])
    offsets_b = points_b - b.to_frame(features[1].keypoints[indices[:, 1]])
    linear = local_maps(points_a, points_b)
    shifts = offsets_b - np.einsum("kij,kj->ki", linear, offsets_a)
    arrays = {"scores": matches.scores[kept], "linear": linear, "shifts": shifts}
    arrays = {name: values.astype(np.float16) for name, values in arrays.items()}
    recipe.save("link", key, arrays | {"indices": indices.astype(np.uint16)}, found=len(matches))


def _verified(matches: Matches, pixel: float) -> np.ndarray:
    """Which matches (K,) fit one epipolar geometry; none if too few do."""
    model = fundamental(matches.points_a, matches.points_b, EPIPOLAR_ERROR * pixel, SAMPLES)
    inliers = np.zeros(len(matches), bool) if model is None else model.inliers
    return inliers & (inliers.sum() >= np.clip(MIN_INLIER_SHARE * len(matches), MIN_INLIERS, PLENTY))
