"""Keypoints from a score map."""

import torch
import torch.nn.functional as F
from torch import Tensor

RADIUS = 3  # px, of non-maximum suppression, and of the border that holds no keypoints
SUPPRESSED = -1e4  # the logit of a place that cannot be a keypoint


def _window_maximum(x: Tensor) -> Tensor:
    """The maximum of each whole 7 x 7 window; six shifted comparisons are ten times faster than max_pool2d."""
    for axis in (1, 2):
        for shift in (1, 2, 3):
            length = x.shape[axis] - shift
            x = torch.maximum(x.narrow(axis, 0, length), x.narrow(axis, shift, length))
    return x


def window_offsets(radius: int, device: torch.device) -> Tensor:
    """The (x, y) offsets ((2 * radius + 1)², 2) of a square window, row by row."""
    steps = torch.arange(-radius, radius + 1, device=device)
    return torch.cartesian_prod(steps, steps).flip(1)


def windows(maps: Tensor, pixels: Tensor, offsets: Tensor) -> Tensor:
    """Values (B, N, K) of maps (B, H, W) at `offsets` (K, 2) around whole `pixels` (B, N, 2)."""
    height, width = maps.shape[1:]
    index = (pixels[..., 1] * width + pixels[..., 0])[..., None] + (offsets[:, 1] * width + offsets[:, 0])
    return maps.flatten(1).gather(1, index.flatten(1).clamp(0, height * width - 1)).view(index.shape)


def detect(logits: Tensor, count: int, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The best local maxima of `logits` (B, H, W): sub-pixel points (B, N, 2) and their logits (B, N).

    Slots that an image cannot fill have the logit SUPPRESSED.
    """
    inner = logits[:, RADIUS:-RADIUS, RADIUS:-RADIUS]
    is_peak = inner == _window_maximum(logits)
    if mask is not None:
        is_peak &= mask[:, RADIUS:-RADIUS, RADIUS:-RADIUS]
    # A 4 x 4 cell holds one peak at most, so only a sixteenth of the map needs ranking.
    cells, where = F.max_pool2d(torch.where(is_peak, inner, SUPPRESSED), 4, ceil_mode=True, return_indices=True)
    best, cell = cells.flatten(1).topk(min(count, cells[0].numel()))
    index = where.flatten(1).gather(1, cell)
    pixels = torch.stack([index % inner.shape[2], index // inner.shape[2]], -1) + RADIUS
    offsets = window_offsets(1, logits.device)
    return pixels + windows(logits, pixels, offsets).softmax(-1) @ offsets.float(), best
