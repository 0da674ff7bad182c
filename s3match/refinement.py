"""Sub-pixel refinement: align the patches around a match, under its local affine map."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.graph.edges import inverse
from s3match.network.keypoints import window_offsets

RADIUS = 6  # samples
STEPS = 3
LONGEST_STEP = 1.5  # samples
DAMPING = 1e-3


def _patches(image: Tensor, centres: Tensor, frames: Tensor, offsets: Tensor) -> Tensor:
    """Bilinear samples (M, K) of `image` (H, W) at centres (M, 2) + frames (M, 2, 2) @ offsets (K, 2)."""
    to_grid = centres.new_tensor([2 / image.shape[1], 2 / image.shape[0]])
    # One product with a block matrix gives interleaved (x, y) directly. Centres stay out of it, for precision.
    spread = torch.einsum("kj,il->ijkl", offsets, torch.eye(2, dtype=image.dtype, device=image.device)).reshape(4, -1)
    grid = ((frames * to_grid[:, None]).flatten(1) @ spread).view(len(centres), 1, len(offsets), 2)
    torch.view_as_complex(grid).add_(torch.view_as_complex((centres + 0.5) * to_grid - 1)[:, None, None])
    # grid_sample divides only its batch among threads, hence one batch entry for each patch.
    return F.grid_sample(image.expand(len(grid), 1, -1, -1), grid, padding_mode="border", align_corners=False)[:, 0, 0]


def _normalise(patches: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """Patches of zero mean and unit deviation under `window`, and the gain (M, 1) that this took."""
    centred = patches - (patches @ window)[:, None]
    gain = ((centred * centred) @ window + 0.25).rsqrt()[:, None]
    return centred * gain, gain


def align_patches(
    image_a: Tensor, points_a: Tensor, image_b: Tensor, points_b: Tensor, linear: Tensor
) -> tuple[Tensor, Tensor]:
    """`points_b` (M, 2) moved to where their patches best fit those of `points_a`, and the patches' correlation (M,).

    Images are (H, W) floats in 0-255, of about the same resolution. `linear` (M, 2, 2) maps steps in a to steps in b.
    The method is inverse-compositional Gauss-Newton, on the translation.
    """
    offsets = window_offsets(RADIUS, points_a.device).float()
    window = torch.exp(-offsets.square().sum(1) / (2 * (0.7 * RADIUS) ** 2))
    window, identity = window / window.sum(), torch.eye(2, dtype=points_a.dtype, device=points_a.device)
    padded = _patches(image_a, points_a, identity.expand_as(linear), window_offsets(RADIUS + 1, window.device).float())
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
        patches, _ = _normalise(_patches(image_b, points_b, linear, offsets), window)
        correlation = (patches * template) @ window
        step = (covariance * (weighted * patches[:, None]).sum(2)[:, None]).sum(2) / -correlation.clamp_min(0.5)[
            :, None
        ]
        points_b = points_b + (linear * step.clamp(-LONGEST_STEP, LONGEST_STEP)[:, None]).sum(2)
    return points_b, correlation
