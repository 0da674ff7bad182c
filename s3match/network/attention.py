"""Bidirectional cross-attention between two coarse maps, which finds and aligns their common view."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s3match.network.descriptors import sample
from s3match.network.pyramid import STRIDES

HEADS = 2


class CrossLayer(nn.Module):
    """Both directions share one projection for queries and keys, so they see the same similarities."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.key_value = nn.Linear(width, 2 * width)
        # A place outside the common view attends to this token.
        self.nowhere = nn.Parameter(torch.zeros(2 * width))
        self.merge = nn.Linear(3 * width, width)
        self.spread = nn.Conv2d(width, width, 3, padding=1)

    def _update(self, x: Tensor, own: Tensor, other: Tensor) -> Tensor:
        other = torch.cat([other, self.nowhere.to(other.dtype).expand(len(x), 1, -1)], 1)
        query, own_value = own.unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        key, value = other.unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        message = F.scaled_dot_product_attention(query, key, value)
        joined = torch.cat([own_value, message, own_value * message], 1).transpose(1, 2).reshape(*x.shape[:3], -1)
        return x + self.spread(self.merge(joined).relu().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Maps are (P, h, w, width); the two may differ in size."""
        tokens_a, tokens_b = (self.key_value(self.norm(x)).flatten(1, 2) for x in (a, b))
        return self._update(a, tokens_a, tokens_b), self._update(b, tokens_b, tokens_a)


class CrossAttention(nn.Module):
    def __init__(self, channels: int, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, width)
        self.layers = nn.ModuleList(CrossLayer(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1 + context))

    def forward(self, coarse_a: Tensor, coarse_b: Tensor) -> tuple[Tensor, Tensor]:
        """Attended maps (P, 1 + context, h, w) from coarse maps (P, C, h, w)."""
        a, b = (self.embed(coarse.permute(0, 2, 3, 1)) for coarse in (coarse_a, coarse_b))
        for layer in self.layers:
            a, b = layer(a, b)
        return self.head(a).permute(0, 3, 1, 2), self.head(b).permute(0, 3, 1, 2)


def read_attended(attended: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """What the pair says of each keypoint: an offset to its score logit (P, N), and a unit context descriptor."""
    samples = sample(attended, points, STRIDES[-1]).float()
    return samples[..., 0], F.normalize(samples[..., 1:], dim=-1)
