"""The graph encoder of SCGM: spline convolutions (Fey et al., SplineCNN, 2018) over each node's neighbours."""

import torch
from torch import Tensor, nn

from s3match.graph.association import gather

RESIDUAL_WEIGHT = 0.1


def bilinear_corners(position: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The flat indices and weights (4, ...) of the knots of a square grid around `position` (..., 2), as (x, y)."""
    low = position.floor().clamp(max=side - 2)
    x, y = (position - low).unbind(-1)
    first = low[..., 1].long() * side + low[..., 0].long()
    knots = torch.stack([first, first + 1, first + side, first + side + 1])
    return knots, torch.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y])


def spline_basis(offsets: Tensor, neighbours: Tensor, kernel: int) -> tuple[Tensor, Tensor]:
    """For each edge, the four (neighbour, knot) rows that a degree-1 B-spline touches, and their weights.

    `offsets` is (P, N, K, 2) in [-1, 1] and `neighbours` (P, N, K). Both results are (4, P, N, K).
    """
    knots, weights = bilinear_corners((offsets.clamp(-1, 1) + 1) * ((kernel - 1) / 2), kernel)
    return neighbours * kernel**2 + knots, weights


class SplineConvolution(nn.Module):
    """A node's own projection, plus the largest of its neighbours' messages, filtered by where each one lies."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.knots = nn.Linear(width, kernel * kernel * width, bias=False)
        self.root = nn.Linear(width, width)

    def forward(self, x: Tensor, rows: Tensor, weights: Tensor, edge_valid: Tensor) -> Tensor:
        table = self.knots(x).view(len(x), -1, x.shape[-1])
        messages = gather(table, rows[0]) * weights[0, ..., None]
        for corner in range(1, 4):
            messages = messages.addcmul(gather(table, rows[corner]), weights[corner, ..., None])
        absent = (~edge_valid[..., None]).to(messages.dtype) * torch.finfo(messages.dtype).min
        return self.root(x) + (messages + absent).amax(2) * edge_valid.any(2, keepdim=True)


class SplineEncoder(nn.Module):
    """Adds to each node's features a tenth of two spline convolutions, run at a bottleneck of `width` channels."""

    def __init__(self, dim: int, width: int, kernel: int = 5) -> None:
        super().__init__()
        self.kernel = kernel
        self.down = nn.Linear(dim, width)
        self.first = SplineConvolution(width, kernel)
        self.second = SplineConvolution(width, kernel)
        self.up = nn.Linear(width, dim)

    def forward(self, features: Tensor, offsets: Tensor, neighbours: Tensor, edge_valid: Tensor) -> Tensor:
        """`features` (P, N, dim); `offsets` (P, N, K, 2) in [-1, 1]; `neighbours` and `edge_valid` (P, N, K)."""
        rows, weights = spline_basis(offsets, neighbours, self.kernel)
        x = self.first(self.down(features), rows, weights, edge_valid).relu()
        return features + RESIDUAL_WEIGHT * self.up(self.second(x, rows, weights, edge_valid))
