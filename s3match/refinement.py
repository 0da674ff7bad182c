"""Sub-pixel refinement: align the patches around a match, under its local affine map."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.devices import upload
from s3match.graph.edges import inverse
from s3match.network.keypoints import window_offsets

RADIUS = 6  # samples
STEPS = 3
LONGEST_STEP = 1.5  # samples
DAMPING = 1e-3


class Aligned(NamedTuple):
    points_b: Tensor  # (P, M, 2)
    correlation: Tensor  # (P, M)
    looseness: Tensor  # (P, M) proportional to the standard error of the point, in its least certain direction


def _patches(images: Sequence[Tensor], centres: Tensor, frames: Tensor, offsets: Tensor) -> Tensor:
    """Bilinear samples (P * M, K) of `images` (H, W) at centres (P, M, 2) + frames (P, M, 2, 2) @ offsets (K, 2)."""
    to_grid = upload(2 / np.array([[image.shape[::-1]] for image in images]), centres.device, centres.dtype)
    # One product with a block matrix gives interleaved (x, y) directly. Centres stay out of it, for precision.
    identity = torch.eye(2, dtype=centres.dtype, device=centres.device)
    spread = torch.einsum("kj,il->ijkl", offsets, identity).reshape(4, -1)
    grids = ((frames * to_grid[..., None]).flatten(2) @ spread).view(*centres.shape[:2], 1, len(offsets), 2)
    torch.view_as_complex(grids).add_(torch.view_as_complex((centres + 0.5) * to_grid - 1)[..., None, None])
    # grid_sample divides only its batch among threads, hence one batch entry for each patch.
    samples = [
        F.grid_sample(image.expand(len(grid), 1, -1, -1), grid, padding_mode="border", align_corners=False)
        for image, grid in zip(images, grids, strict=True)
    ]
    return (samples[0] if len(samples) == 1 else torch.cat(samples))[:, 0, 0]


def _normalise(patches: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """Patches of zero mean and unit deviation under `window`, and the gain (M, 1) that this took."""
    centred = patches - (patches @ window)[:, None]
    gain = ((centred * centred) @ window + 0.25).rsqrt()[:, None]
    return centred * gain, gain


def align_patches(
    images_a: Sequence[Tensor], points_a: Tensor, images_b: Sequence[Tensor], points_b: Tensor, linear: Tensor
) -> Aligned:
    """`points_b` (P, M, 2) moved to where their patches best fit those of `points_a`.

    A pair's images are (H, W) floats in 0-255, of about one resolution. `linear` (P, M, 2, 2) maps steps in a to steps
    in b. The method is inverse-compositional Gauss-Newton, on the translation.
    """
    offsets = window_offsets(RADIUS, points_a.device).float()
    window = torch.exp(-offsets.square().sum(1) / (2 * (0.7 * RADIUS) ** 2))
    window, identity = window / window.sum(), torch.eye(2, dtype=points_a.dtype, device=points_a.device)
    padded = _patches(images_a, points_a, identity.expand_as(linear), window_offsets(RADIUS + 1, window.device).float())
    padded = padded.view(-1, 2 * RADIUS + 3, 2 * RADIUS + 3)
    template, gain = _normalise(padded[:, 1:-1, 1:-1].flatten(1), window)
    slopes = torch.stack([padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]], 1)
    slopes = slopes.flatten(2) * (gain / 2)[..., None]
    # Normalisation removes offset and gain, so the parts of a slope that look like those carry no information.
    slopes = slopes - (slopes @ window)[..., None]
    slopes = slopes - ((slopes * template[:, None]) @ window)[..., None] * template[:, None]
    weighted = slopes * window
    covariance = inverse(weighted @ slopes.mT + DAMPING * identity)
    for _ in range(STEPS):
        patches, _ = _normalise(_patches(images_b, points_b, linear, offsets), window)
        correlation = (patches * template) @ window
        step = (covariance * (weighted * patches[:, None]).sum(2)[:, None]).sum(2)
        step = (step / -correlation.clamp_min(0.5)[:, None]).clamp(-LONGEST_STEP, LONGEST_STEP)
        points_b = points_b + (linear * step.view_as(points_b)[:, :, None]).sum(3)
    xx, xy, _, yy = covariance.flatten(1).unbind(1)
    widest = (xx + yy) / 2 + torch.hypot((xx - yy) / 2, xy)
    looseness = (widest * (correlation.clamp(0.1, 0.995) ** -2 - 1)).sqrt()
    return Aligned(points_b, correlation.view(points_b.shape[:2]), looseness.view(points_b.shape[:2]))
