"""The local maps that groups of seeds share. Each surface of a scene has its own."""

import torch
from torch import Tensor

from s3match.graph.association import gather
from s3match.graph.edges import inverse, median_map
from s3match.graph.seeds import Seeds

FAR, NEAR = 0.4, 0.24  # as `difference`: from every map already known, and from the others of a group
VOTERS = 256  # seeds


def difference(first: Tensor, second: Tensor) -> Tensor:
    """Between maps (..., 2, 2); a stretch by a tenth along one axis is about 0.1."""
    return 2 * ((first - second) @ inverse(first + second)).flatten(-2).norm(dim=-1)


def other_maps(seeds: Seeds, known: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The commonest local maps (P, count, 2, 2) unlike `known` (P, 2, 2) and each other, and their seeds (P, count)."""
    odd = seeds.confidence * (difference(seeds.linear, known[:, None]) > FAR)
    odd, voters = odd.topk(min(VOTERS, odd.shape[1]))
    linear, free = gather(seeds.linear, voters), odd > 0
    alike = difference(linear[:, :, None], linear[:, None]) < NEAR
    maps, sizes = [], []
    for _ in range(count):
        groups = alike & free[:, None] & free[:, :, None]
        group = gather(groups, groups.sum(2).argmax(1, keepdim=True))[:, 0]
        maps.append(median_map(linear, group))
        sizes.append(group.sum(1))
        free = free & (difference(linear, maps[-1][:, None]) > FAR)
    return torch.stack(maps, 1), torch.stack(sizes, 1)
