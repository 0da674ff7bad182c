"""Multi-scale descriptors: samples of every pyramid level at a keypoint, concatenated and projected."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s3match.network.pyramid import STRIDES


def sample(level: Tensor, points: Tensor, stride: int) -> Tensor:
    """Bilinear samples (B, N, C) of a level (B, C, h, w) at `points` (B, N, 2), given in input pixels."""
    batch, channels, height, width = level.shape
    x, y = (points.movedim(-1, 0).contiguous() / stride + (0.5 / stride - 0.5)).clamp_min(0)
    x, y = x.clamp_max(width - 1), y.clamp_max(height - 1)
    left, top = x.long(), y.long()
    u, v = x.frac(), y.frac()
    first = left.add(top, alpha=width).add(torch.arange(batch, device=level.device)[:, None], alpha=height * width)
    below, beside = first.add(v > 0, alpha=width), u > 0  # never past the edge, where the fraction is zero
    index, both = torch.stack([first, first + beside, below, below + beside], -1), u * v
    weights = torch.stack([1 - u - v + both, u - both, v - both, both], -1).to(level.dtype)
    # Whole rows of a channels-last level are read at once, which grid_sample cannot do.
    rows = level.permute(0, 2, 3, 1).reshape(-1, channels)
    if level.is_cpu and not (level.requires_grad or torch.compiler.is_exporting()):  # fused, but with a slow gradient
        return F.embedding_bag(index.view(-1, 4), rows, mode="sum", per_sample_weights=weights.view(-1, 4)).view(
            *x.shape, channels
        )
    return (rows.index_select(0, index.flatten()).view(*index.shape, channels) * weights[..., None]).sum(2)


class DescriptorHead(nn.Module):
    def __init__(self, channels: int, hidden: int, size: int) -> None:
        super().__init__()
        self.project: nn.Module = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, size)
        )

    def forward(self, levels: list[Tensor], points: Tensor) -> Tensor:
        """Unit descriptors (B, N, size)."""
        samples = [sample(level, points, stride) for level, stride in zip(levels, STRIDES, strict=True)]
        return F.normalize(self.project(torch.cat(samples, -1)).float(), dim=-1)
