"""Growth: seeds predict where the partners of the points around them lie."""

from typing import NamedTuple

import torch
from torch import Tensor

from s3match.graph.association import gather
from s3match.graph.construction import Nodes, one_to_one
from s3match.graph.edges import squared_norm
from s3match.graph.neighbours import nearest
from s3match.graph.seeds import Seeds

PREDICTORS = 3  # nearest seeds; several, because they may lie on different surfaces
CELL = 4.0  # px
TOLERANCE = (3.0, 0.04)  # σ of a prediction, as px + share of the distance to its seed
MIN_LOGIT = 8.0
GROWN = 0.9  # a grown match's confidence, as a share of its seed's
SEED_MERIT = 100.0  # more than any prediction's


class Prediction(NamedTuple):
    """Each is (P, N)."""

    merit: Tensor  # positive where the partner is near enough and alike enough
    index_b: Tensor
    logit: Tensor
    source: Tensor  # the seed's slot


def _closest_point(nodes: Nodes, queries: Tensor, side: int) -> Tensor:
    """The node (P, Q) nearest to each query (P, Q, 2) among those in the cells around it, of a grid `side` px wide."""
    cells, device = int(side / CELL) + 3, queries.device

    def cell_of(points: Tensor) -> Tensor:
        x, y = (points.nan_to_num() / CELL + 1).clamp(1, cells - 2).long().unbind(-1)
        return y * cells + x

    count = nodes.valid.shape[1]
    order = torch.where(nodes.valid, torch.arange(count, device=device), count - 1)
    grid = order.new_full((len(order), cells * cells), count - 1).scatter_reduce(
        1, cell_of(nodes.points), order, "amin"
    )
    steps = torch.arange(-1, 2, device=device)
    around = gather(grid, cell_of(queries)[..., None] + (steps[:, None] * cells + steps).flatten())
    closest = squared_norm(gather(nodes.points, around) - queries[:, :, None]).argmin(2, keepdim=True)
    return around.gather(2, closest)[..., 0]


def similarity(looks: Tensor, b: Nodes, index_b: Tensor) -> Tensor:
    """The logits (P, N, K) between descriptors (P, N, D) and the nodes of b at `index_b` (P, N, K)."""
    return (gather(b.mean, index_b).mul_(looks[:, :, None]) @ looks.new_ones(looks.shape[2])).float()


def predict(a: Nodes, b: Nodes, seeds: Seeds, side_b: int, points: Tensor, looks: Tensor) -> Prediction:
    """The best partner that a seed nearby predicts for each of `points` (P, N, 2) in a, described by `looks`."""
    seed_a, seed_b = gather(a.points, seeds.index_a), gather(b.points, seeds.index_b)
    source = nearest(points, seed_a, seeds.confidence > 0, PREDICTORS)
    step = points[:, :, None] - gather(seed_a, source)
    linear = gather(seeds.linear, source)
    predicted = gather(seed_b, source) + linear[..., 0] * step[..., :1] + linear[..., 1] * step[..., 1:]
    partner = _closest_point(b, predicted.flatten(1, 2), side_b).view_as(source)
    distance = squared_norm(step).sqrt()
    is_seed = distance == 0
    partner = torch.where(is_seed, gather(seeds.index_b, source), partner)
    miss = squared_norm(gather(b.points, partner) - predicted) / (TOLERANCE[0] + TOLERANCE[1] * distance).square()
    logits = similarity(looks, b, partner)
    possible = (gather(seeds.confidence, source) > 0) & gather(b.valid, partner)
    merit, best = (torch.where(is_seed, SEED_MERIT, logits - MIN_LOGIT - miss) * possible).max(2, keepdim=True)
    return Prediction(merit[..., 0], *(x.gather(2, best)[..., 0] for x in (partner, logits, source)))


def grow(a: Nodes, b: Nodes, seeds: Seeds, side_b: int) -> Seeds:
    """One slot for each node of a, holding its seed or else its predicted partner.

    `side_b` bounds the coordinates of b's points.
    """
    (pairs, n_a), n_b = a.valid.shape, b.valid.shape[1]
    merit, index_b, _, source = predict(a, b, seeds, side_b, a.points, a.mean)
    index_a, confidence = torch.arange(n_a, device=merit.device).expand(pairs, -1), gather(seeds.confidence, source)
    kept = one_to_one(index_a, index_b, merit * a.valid, n_a, n_b)
    confidence = torch.where(merit == SEED_MERIT, confidence, GROWN * confidence) * kept
    return Seeds(index_a, index_b, confidence, gather(seeds.linear, source))
