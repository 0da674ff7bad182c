"""The frozen timm backbone, and the square view of an object that it is shown."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from s3match.devices import fast_dtype
from s3match.graph.spline import bilinear_corners

MARGIN = 0.4  # context on each side of the landmarks, in their extents
MAX_STRETCH = 1.5  # of a view, unless the image itself is longer
SMALLEST_VIEW = 32.0  # px
STENCIL = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))  # in patches; the neighbours place a point within its patch


@dataclass(frozen=True)
class BackboneSettings:
    name: str = "vit_small_patch14_dinov2.lvd142m"
    block: int = 9  # later blocks tell an object's parts apart less well
    size: int = 308  # px, of a view
    dim: int = 384


def object_box(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The corners (2, 2) of the part of an image of this `shape` that shows `points` (N, 2) in context."""
    limits = -0.5, np.array(shape[1::-1]) - 0.5
    low, high = points.min(0).clip(*limits), points.max(0).clip(*limits)
    size = np.maximum((high - low) * (1 + 2 * MARGIN), SMALLEST_VIEW)
    size = np.maximum(size, size.max() / MAX_STRETCH)
    return np.clip((low + high) / 2 + np.array([[-0.5], [0.5]]) * size, *limits)


def box_to_view(box: np.ndarray) -> np.ndarray:
    """The affine map (3, 3) from pixels to view coordinates, in which the box spans [-1, 1]."""
    scale = 2 / (box[1] - box[0])
    to_view = np.diag([*scale, 1.0])
    to_view[:2, 2] = -scale * box.mean(0)
    return to_view


def to_coordinates(to_view: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ to_view[:2, :2].T + to_view[:2, 2]


def render(image: np.ndarray, to_view: np.ndarray, size: int) -> np.ndarray:
    """The view as a (size, size, 3) image."""
    to_pixels = np.array([[size / 2, 0, (size - 1) / 2], [0, size / 2, (size - 1) / 2]]) @ to_view
    # Warping alone would alias, so a large image is first halved; this keeps even pixels' centres.
    while np.linalg.norm(to_pixels[:, :2], axis=0).max() < 0.6:
        image, to_pixels = cv2.pyrDown(image), to_pixels * [2, 2, 1]
    return cv2.warpAffine(image, to_pixels, (size, size), borderMode=cv2.BORDER_REFLECT)


class Backbone:
    """The patch features of one block of a vision transformer."""

    def __init__(self, settings: BackboneSettings, device: torch.device) -> None:
        import timm

        if settings.name not in timm.list_pretrained():  # timm would also take a repository or a folder for a name
            raise ValueError(f"{settings.name!r} is not one of timm's pretrained models")
        with torch.random.fork_rng([]):
            model: Any = timm.create_model(settings.name, pretrained=True, img_size=settings.size)
        self.model = model.to(device, fast_dtype(device)).eval().requires_grad_(False)
        self.block, self.size, self.device = settings.block, settings.size, device
        self.mean, self.std = (torch.tensor(model.pretrained_cfg[key], device=device) for key in ("mean", "std"))

    def __call__(self, view: np.ndarray) -> Tensor:
        """Unit features (G * G, dim) in bfloat16, row by row, of a rendered view."""
        pixels = (torch.as_tensor(view, device=self.device) / 255 - self.mean) / self.std
        batch = pixels.permute(2, 0, 1)[None].to(fast_dtype(self.device))
        (patches,) = self.model.forward_intermediates(
            batch, [self.block], norm=True, stop_early=True, output_fmt="NLC", intermediates_only=True
        )
        return F.normalize(patches[0].float(), dim=-1).bfloat16()


load_backbone = cache(Backbone)


def sample(patches: Tensor, points: Tensor) -> Tensor:
    """Features (P, N, 5, dim) of `patches` (P, G * G, dim) at view coordinates (P, N, 2), and a patch to each side."""
    side = math.isqrt(patches.shape[1])
    cells = ((points[:, :, None] + 1) * side / 2 - 0.5 + points.new_tensor(STENCIL)).clamp(0, side - 1)
    rows, weights = (corners.movedim(0, -1).flatten(0, 2) for corners in bilinear_corners(cells, side))
    rows = rows + side**2 * (torch.arange(len(rows), device=rows.device) // cells[0, ..., 0].numel())[:, None]
    features = F.embedding_bag(rows, patches.flatten(0, 1), mode="sum", per_sample_weights=weights.to(patches.dtype))
    return features.float().unflatten(0, cells.shape[:3])
