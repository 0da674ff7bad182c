"""One pass over a batch of pairs of views: attention, candidates, a solver, and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.batches import in_groups, join, split, stack, whole_slots
from s3match.coordinates import transform
from s3match.devices import upload
from s3match.features import View
from s3match.graph.association import gather
from s3match.graph.construction import Candidates, Nodes, find_candidates, mutual_neighbours
from s3match.graph.edges import median_map
from s3match.graph.rivals import distinctiveness
from s3match.graph.scgm import Scgm
from s3match.graph.seeds import Seeds, choose, confirm, spectral_scores
from s3match.network.attention import read_attended
from s3match.network.keypoints import SUPPRESSED
from s3match.network.model import CONTEXT_SHARPNESS, SHARPNESS, Network

MOST_SUPPRESSION = 1.5  # of a score logit; a strong keypoint outlives a mistake of attention
USUAL_CONTEXT = 3.0  # what context descriptors add to the logit of a typical match
THRESHOLDS = {"scgm": 0.12, "spectral": 0.3}  # of each solver's scores
BELIEVED = 14.0  # the strength that is enough to grow from; under it, the spectral solver is asked too
CONVINCING = 50.0  # the strength that the spectral solver then needs, as it is more easily fooled


class Pass(NamedTuple):
    """The outcome for one pair. Nodes and seeds have no pair axis, and seeds index the whole pools."""

    view_a: View
    view_b: View
    a: Nodes
    b: Nodes
    seeds: Seeds
    solver: str
    strength: float  # the expected number of right seeds
    seed_count: int
    distinctiveness: float  # the share of the best seeds that look like no other place
    typical: np.ndarray  # (2, 2) the median of the seeds' local maps; NaN without seeds


def _attended(network: Network, pairs: Sequence[tuple[View, View]]) -> list[tuple[Tensor, ...]]:
    """Each pair's score offsets and context descriptors, of a and then of b. The pairs' coarse maps are of one size."""
    like, sides = network.like, list(zip(*pairs, strict=True))
    maps = network.attend(*(torch.stack([upload(v.coarse, like.device) for v in views]).to(like) for views in sides))
    parts: list[Tensor] = []
    for views, attended in zip(sides, maps, strict=True):
        points = stack([upload(view.points, like.device) for view in views])
        parts += read_attended(attended, transform(np.stack([view.to_coarse for view in views]), points))
    return list(zip(*(values.unbind() for values in parts), strict=True))


def _pools(views: Sequence[View], like: Tensor) -> Nodes:
    points = stack([upload(view.points, like.device) for view in views])
    logits = stack([upload(view.logits, like.device) for view in views], SUPPRESSED)
    descriptors = stack([upload(view.descriptors, like.device) for view in views]).to(like, copy=True)
    mean, gain = F.normalize(reduce(torch.add, descriptors.unbind(2)).float(), dim=-1).to(like), SHARPNESS**0.5
    return Nodes(points, logits > SUPPRESSED, logits, descriptors.mul_(gain), mean.mul_(gain), mean[..., :0])


def attend(network: Network, pairs: Sequence[tuple[View, View]], attention: bool) -> tuple[Nodes, Nodes]:
    """Both sides' whole pools, with attended scores and context descriptors."""
    a, b = (_pools(views, network.like) for views in zip(*pairs, strict=True))
    if not attention:
        return a, b
    rows = in_groups(partial(_attended, network), pairs, [(one.coarse.shape, two.coarse.shape) for one, two in pairs])
    offset_a, context_a, offset_b, context_b = map(stack, zip(*rows, strict=True))

    def attended(side: Nodes, offset: Tensor, context: Tensor) -> Nodes:
        context = (context * CONTEXT_SHARPNESS**0.5).to(side.mean)
        return side._replace(scores=side.scores + offset.clamp_min(-MOST_SUPPRESSION), context=context)

    return attended(a, offset_a, context_a), attended(b, offset_b, context_b)


def select(nodes: Nodes, count: int) -> tuple[Nodes, Tensor]:
    """The nodes with the best attended scores, and their indices (P, count)."""
    index = nodes.scores.where(nodes.valid, SUPPRESSED).topk(min(whole_slots(count), nodes.scores.shape[1])).indices
    return Nodes(*(gather(values, index) for values in nodes)), index


def _solve(scgm: Scgm | None, a: Nodes, b: Nodes, candidates: Candidates | None, solver: str) -> Seeds:
    """The nearest solver takes no candidates."""
    if candidates is None:
        index_a, index_b, scores = mutual_neighbours(a, b)
        identity = torch.eye(2, dtype=scores.dtype, device=scores.device)
        return Seeds(index_a, index_b, scores, identity.expand(*scores.shape, 2, 2))
    scores = scgm(a, b, candidates) if scgm and solver == "scgm" else spectral_scores(candidates)
    return confirm(a.points, b.points, *choose(candidates.graph, scores, THRESHOLDS[solver]), rate=solver == "spectral")


def _scales(pair: tuple[View, View]) -> tuple[int, int]:
    """Features from matchers of different presets cannot share a batch."""
    return pair[0].descriptors.shape[1], pair[1].descriptors.shape[1]


def _passes(pairs: Sequence[tuple[View, View]], a: Nodes, b: Nodes, seeds: Seeds, solver: str) -> list[Pass]:
    """With all that retries decide by, which one read brings from the device."""
    found = seeds.confidence > 0
    # An empty slot must not point into padding that a later batch lacks.
    seeds = seeds._replace(index_a=seeds.index_a * found, index_b=seeds.index_b * found)
    typical = median_map(seeds.linear, found).flatten(1)
    sums = torch.stack([seeds.confidence.sum(1), found.sum(1), distinctiveness(a, b, seeds)], 1)
    rows = zip(pairs, split(a), split(b), split(seeds), torch.cat([sums, typical], 1).tolist(), strict=True)
    return [
        Pass(*pair, own_a, own_b, own, solver, strength, int(count), distinct, np.reshape(linear, (2, 2)))
        for pair, own_a, own_b, own, (strength, count, distinct, *linear) in rows
    ]


@dataclass(frozen=True)
class Pairing:
    network: Network
    scgm: Scgm | None
    solver: str  # "auto" is SCGM, unless the spectral solver does better
    attention: bool

    @property
    def first_solver(self) -> str:
        return self.solver if self.solver != "auto" else "scgm" if self.scgm else "spectral"

    def run(self, pairs: Sequence[tuple[View, View]], count: int) -> list[Pass]:
        """Match `count` keypoints of each view."""

        def batch(group: list[tuple[View, View]]) -> list[Pass]:
            return self._match(group, *attend(self.network, group, self.attention), count, self.attention)

        return in_groups(batch, pairs, list(map(_scales, pairs)))

    def without_context(self, passes: Sequence[Pass], count: int) -> list[Pass]:
        """The same passes, with attention only selecting the keypoints."""

        def batch(group: list[Pass]) -> list[Pass]:
            pools = join([found.a for found in group]), join([found.b for found in group])
            return self._match([found[:2] for found in group], *pools, count, False)

        return in_groups(batch, passes, [_scales(found[:2]) for found in passes])

    def _match(
        self, pairs: Sequence[tuple[View, View]], pool_a: Nodes, pool_b: Nodes, count: int, context: bool
    ) -> list[Pass]:
        (a, chosen_a), (b, chosen_b) = select(pool_a, count), select(pool_b, count)
        if not context:
            usual = USUAL_CONTEXT**0.5
            a, b = (side._replace(context=side.mean.new_full((*side.valid.shape, 1), usual)) for side in (a, b))
        candidates = None if self.solver == "nearest" else find_candidates(a, b)

        def outcomes(solver: str) -> list[Pass]:
            seeds = _solve(self.scgm, a, b, candidates, solver)
            seeds = seeds._replace(index_a=gather(chosen_a, seeds.index_a), index_b=gather(chosen_b, seeds.index_b))
            return _passes(pairs, pool_a, pool_b, seeds, solver)

        passes = outcomes(self.first_solver)
        if self.solver == "auto" and self.scgm and any(found.strength < BELIEVED for found in passes):
            fallbacks = zip(passes, outcomes("spectral"), strict=True)
            return [new if old.strength < BELIEVED and new.strength > CONVINCING else old for old, new in fallbacks]
        return passes
