"""Exact top-k and nearest-neighbour search, in a form that is quick on a CPU and on a GPU."""

import torch
from torch import Tensor

BLOCK = 2**22  # entries of a distance matrix held at once, for each pair
FAR = 1e14  # px²


def top_k(values: Tensor, k: int) -> Tensor:
    """Indices (..., k) of the largest entries along the last axis, largest first.

    torch.topk is not vectorised, and amax is. The k largest entries lie in the k groups with the largest maxima, so
    only those are ranked.
    """
    length = values.shape[-1]
    size = next((size for size in (32, 16, 8, 4) if length % size == 0 and size * size * k <= length * 2), 0)
    if not size:
        return values.topk(min(k, length)).indices
    groups = length // size
    best = values.unflatten(-1, (size, groups)).amax(-2).topk(k, sorted=False).indices
    members = (best[..., None] + torch.arange(0, length, groups, device=values.device)).flatten(-2)
    return members.gather(-1, values.gather(-1, members).topk(k).indices)


def nearest(queries: Tensor, points: Tensor, valid: Tensor, k: int) -> Tensor:
    """Indices (P, Q, k) of the `points` (P, N, D) nearest to `queries` (P, Q, D). Invalid points come last."""
    # -|q - p|² / 2 ranks as q·p - |p|² / 2 does, which is one matrix product.
    bias = torch.where(valid, points.square().sum(-1), FAR) / -2
    keys = torch.cat([points, bias[..., None]], -1).mT
    queries = torch.cat([queries, torch.ones_like(queries[..., :1])], -1)
    return torch.cat([top_k(block @ keys, k) for block in queries.split(max(1, BLOCK // points.shape[1]), 1)], 1)
