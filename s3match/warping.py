"""Resized and warped copies of a grey image, on its device, with the exact map of their coordinates."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.coordinates import fit_canvas, scaling
from s3match.devices import upload


def resize(image: Tensor, x: float, y: float) -> tuple[Tensor, np.ndarray]:
    """`image` (..., H, W) scaled by about these factors, and the map (3, 3) from its pixels to the result's."""
    *batch, height, width = image.shape
    size = max(1, round(height * y)), max(1, round(width * x))
    if size != (height, width):
        mode = "bicubic" if min(x, y) > 1 else "bilinear"
        image = F.interpolate(image.reshape(-1, 1, height, width), size, mode=mode, antialias=min(x, y) < 1)
        image = image.view(*batch, *size)
    return image, scaling(size[1] / width, size[0] / height)


def warp(image: Tensor, linear: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The whole `image` (H, W) under `linear` (2, 2), mirrored to fill its canvas, and the map (3, 3) to it."""
    if linear[0, 1] == linear[1, 0] == 0 and linear.diagonal().min() > 0:
        return resize(image, *linear.diagonal())
    image, shrunk = resize(image, *np.linalg.norm(linear, axis=0).clip(max=1))  # against aliasing
    height, width = image.shape
    affine, canvas = fit_canvas(linear @ np.linalg.inv(shrunk[:2, :2]), width, height)
    to_grid = np.array([[2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1]]) @ np.linalg.inv(affine)
    along_x, along_y, origin = upload(to_grid.T, image.device, image.dtype)
    x, y = (torch.arange(side, device=image.device)[:, None] for side in canvas)
    grid = (y * along_y + origin).repeat(1, canvas[0]) + (x * along_x).flatten()
    warped = F.grid_sample(
        image[None, None], grid.view(1, canvas[1], -1, 2), padding_mode="reflection", align_corners=False
    )
    return warped[0, 0], affine @ shrunk
