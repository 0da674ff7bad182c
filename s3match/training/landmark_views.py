"""SCGM's first stage of augmentation (§4.1). The backbone is frozen, so each view is encoded once and kept."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from s3match.landmarks.backbone import Backbone, box_to_view, object_box, render, to_coordinates

OBJECT_VIEWS = 10
PHOTO_VIEWS = 2
PHOTO_SITES = 48  # places that stand in for a photo's landmarks
PHOTO_FLIPS = (0.25, 0.05)  # horizontal, vertical
TURN = 12.0  # degrees


@dataclass(frozen=True)
class Views:
    """V views of one object. The first is the one that `match_keypoints` would take."""

    patches: Tensor  # (V, G * G, dim)
    points: np.ndarray  # (V, N, 2) in view coordinates; beyond ±1 where a crop lost them
    given: bool  # whether the points are landmarks, not random sites


def random_sites(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Points (PHOTO_SITES, 2) scattered over a random part of a photo."""
    half = rng.uniform(0.1, 0.35, 2)
    unit = rng.uniform(half, 1 - half) + half * rng.uniform(-1, 1, (PHOTO_SITES, 2))
    return unit * image.shape[1::-1] - 0.5


def _random_view(rng: Generator, image: np.ndarray, points: np.ndarray, flips: tuple[float, float]) -> np.ndarray:
    """A crop between the object's and the whole image's, which is what scattered outliers call for."""
    box = object_box(points, image.shape)
    whole = np.array([[0, 0], image.shape[1::-1]]) - 0.5
    box = box + np.clip(rng.uniform(-0.2, 1.8), -0.2, 1) * (whole - box)
    scale = rng.uniform(0.95, 1.15, 2) * np.where(rng.random(2) < flips, -1, 1)
    jitter = cv2.getRotationMatrix2D((0, 0), rng.uniform(-TURN, TURN), 1) * scale[:, None]
    jitter[:, 2] = rng.uniform(-0.08, 0.08, 2)
    return np.vstack([jitter, [0, 0, 1]]) @ box_to_view(box)


def _recolour(rng: Generator, view: np.ndarray) -> np.ndarray:
    """Colour jitter, greying and blur, at the rates of §5.1."""
    from torchvision.transforms import v2

    change = v2.Compose(
        [
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], 0.25),
        ]
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(rng.integers(2**31)))
        return np.array(change(Image.fromarray(view)))


def encode_views(rng: Generator, backbone: Backbone, image: np.ndarray, landmarks: np.ndarray | None) -> Views:
    """Views of an object with these `landmarks`, or of a random part of a photo that has none."""
    given = landmarks is not None
    points = random_sites(rng, image) if landmarks is None else landmarks
    # A mirrored object would swap its left and right landmarks, which positions alone do not name.
    count, flips = (OBJECT_VIEWS, (0.0, 0.0)) if given else (PHOTO_VIEWS, PHOTO_FLIPS)
    to_views = [box_to_view(object_box(points, image.shape))]
    to_views += [_random_view(rng, image, points, flips) for _ in range(count - 1)]
    plain, *others = (render(image, to_view, backbone.size) for to_view in to_views)
    patches = torch.stack([backbone(view) for view in [plain, *(_recolour(rng, view) for view in others)]])
    return Views(patches, np.stack([to_coordinates(to_view, points) for to_view in to_views]), given)
