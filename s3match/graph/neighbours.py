"""Neighbour search in a form that vectorises: the best of each of k interleaved groups, in place of the best k.

The very best is always found, and the others are nearly always among the best few k. torch.topk and argmax are not
vectorised on a CPU and take ten times as long, so an entry's index is packed into its lowest bits and amax finds it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FAR = 1e12  # px²


def _packed_products(keys: Tensor, queries: Tensor, k: int, largest: bool) -> Tensor:
    """For each query (P, Q, D), the best product with each group of `keys` (P, N, D), as int32 (P, Q, k) that
    hold its index in their low bits. Products compare correctly unless both are negative."""
    pairs, count = keys.shape[:2]
    index = torch.arange(count, dtype=torch.int32, device=keys.device)[:, None]
    block = 2**19 if keys.is_cpu else 2**26  # products held at once: a CPU's cache, or plenty
    best = []
    for part in queries.split(max(16, block // (pairs * count) // 16 * 16), 1):
        packed = (keys @ part.mT).float().view(torch.int32).bitwise_and_(~_index_mask(count)).bitwise_or_(index)
        groups = packed.view(pairs, count // k, k, -1)
        best.append(groups.amax(1) if largest else groups.amin(1))
    return torch.cat(best, 2).mT


def _index_mask(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def most_similar(queries: Tensor, keys: Tensor, k: int, groups: int = 8) -> tuple[Tensor, Tensor]:
    """Large products (P, Q, k) of `queries` (P, Q, D) with `keys` (P, N, D), the largest first, and their indices.

    N is a multiple of `groups`.
    """
    packed, mask = _packed_products(keys, queries, groups, True).topk(k).values, _index_mask(keys.shape[1])
    return (packed & ~mask).view(torch.float32), (packed & mask).long()


def nearest(queries: Tensor, points: Tensor, valid: Tensor, k: int) -> Tensor:
    """Indices (P, Q, k) of `points` (P, N, D) near `queries` (P, Q, D), in no order.

    An invalid point appears only for a group without valid ones.
    """
    count = points.shape[1]
    # |q - p|² as one product; adding 1 keeps it positive under rounding.
    bias = torch.where(valid, points.square().sum(-1) + 1, FAR)[..., None]
    keys = torch.cat([-2 * points, torch.ones_like(bias), bias], -1)
    padding = F.pad(keys.new_zeros(len(keys), -count % k, keys.shape[2] - 1), (0, 1), value=2 * FAR)
    keys = torch.cat([keys, padding], 1)
    queries = F.pad(torch.cat([queries, queries.square().sum(-1, keepdim=True)], -1), (0, 1), value=1.0)
    packed = _packed_products(keys, queries, k, False)
    return (packed & _index_mask(keys.shape[1])).clamp_max(count - 1).long().contiguous()
