"""Neighbour search in a form that vectorises: the best of each of k groups, in place of the best k.

The very best is always found, and the others are nearly always among the best few k. torch.topk and argmax are not
vectorised on a CPU and take ten times as long, so an entry's index is packed into its lowest bits and amax finds it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

FAR = 1e12  # px²
GROUPS = 8  # in the search of descriptors


def _products(keys: Tensor, queries: Tensor, mask: int) -> Iterator[Tensor]:
    """The products (P, N, q) of `keys` (P, N, D) with blocks of `queries` (P, Q, D), as int32 with the bits of `mask`
    cleared for an index. They compare correctly unless both are negative."""
    block = 2**19 if keys.is_cpu else 2**26  # products held at once: a CPU's cache, or plenty
    for part in queries.split(max(16, block // (keys.shape[0] * keys.shape[1]) // 16 * 16), 1):
        yield (keys @ part.mT).float().view(torch.int32).bitwise_and_(~mask)


def _index_mask(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def most_similar(a: Tensor, b: Tensor, k: int) -> list[tuple[Tensor, Tensor]]:
    """For `a` (P, N, D) and then for `b` (P, M, D): large products (P, N or M, k) with the other side, the largest
    first, and their indices. N and M are multiples of GROUPS."""
    count = max(a.shape[1], b.shape[1])
    index, mask = torch.arange(count, dtype=torch.int32, device=a.device), _index_mask(count)
    of_a, of_b, start = [], [], 0
    for block in _products(b, a, mask):
        of_b.append((block | index[start : start + block.shape[2]]).unflatten(2, (GROUPS, -1)).amax(3))
        of_a.append(block.bitwise_or_(index[: b.shape[1], None]).unflatten(1, (-1, GROUPS)).amax(1))
        start += block.shape[2]
    best = torch.cat(of_a, 2).mT.topk(k).values, torch.cat(of_b, 2).topk(k).values
    return [((packed & ~mask).view(torch.float32), (packed & mask).long()) for packed in best]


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
    index = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device)[:, None]
    mask = _index_mask(keys.shape[1])
    best = [block.bitwise_or_(index).unflatten(1, (-1, k)).amin(1) for block in _products(keys, queries, mask)]
    return torch.cat(best, 2).bitwise_and_(mask).clamp_max_(count - 1).mT.contiguous().long()
