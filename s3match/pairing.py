"""One pass over a batch of pairs of views: attention, candidates, a solver, and seeds."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.coordinates import transform
from s3match.features import View
from s3match.graph.association import gather
from s3match.graph.construction import Candidates, Nodes, find_candidates, mutual_neighbours
from s3match.graph.scgm import Scgm
from s3match.graph.seeds import Seeds, choose, confirm, spectral_scores
from s3match.network.attention import read_attended
from s3match.network.keypoints import SUPPRESSED
from s3match.network.model import CONTEXT_SHARPNESS, SHARPNESS, Network

MOST_SUPPRESSION = 1.5  # of a score logit; a strong keypoint outlives a mistake of attention
USUAL_CONTEXT = 3.0  # what context descriptors add to the logit of a typical match
SLOT_MULTIPLE = 64  # sizes are rounded up to it, so that they divide into groups, and few sizes occur
THRESHOLDS = {"scgm": 0.12, "spectral": 0.3}  # of each solver's scores
BELIEVED = 14.0  # the strength that is enough to grow from; under it, the spectral solver is asked too
CONVINCING = 50.0  # the strength that the spectral solver then needs, as it is more easily fooled
Batch = TypeVar("Batch", Nodes, Seeds)


class Pass(NamedTuple):
    """The outcome for one pair. Nodes and seeds keep a leading axis of one, and seeds index the whole pools."""

    view_a: View
    view_b: View
    a: Nodes
    b: Nodes
    seeds: Seeds
    solver: str
    strength: float  # the expected number of right seeds


def whole_slots(count: int) -> int:
    return -(-max(1, count) // SLOT_MULTIPLE) * SLOT_MULTIPLE


def _stack(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
    slots = whole_slots(max(map(len, tensors)))
    if len(tensors) == 1 and len(tensors[0]) == slots:
        return tensors[0][None]
    return torch.stack([F.pad(x, (0, 0) * (x.ndim - 1) + (0, slots - len(x)), value=fill) for x in tensors])


def attend(network: Network, pairs: Sequence[tuple[View, View]], attention: bool) -> tuple[Nodes, Nodes]:
    """Both sides' whole pools, with attended scores and context descriptors."""
    like = network.like
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    attended: list[list[Tensor | None]] = [[None] * len(pairs) for _ in sides]
    shapes = [(a.coarse.shape, b.coarse.shape) for a, b in pairs]
    for shape in dict.fromkeys(shapes) if attention else ():
        group = [index for index, other in enumerate(shapes) if other == shape]
        maps = network.attend(*(torch.stack([views[index].coarse for index in group]).to(like) for views in sides))
        for side in 0, 1:
            for index, single in zip(group, maps[side].split(1), strict=True):
                attended[side][index] = single
    return _nodes(sides[0], attended[0], like), _nodes(sides[1], attended[1], like)


def _nodes(views: Sequence[View], attended: Sequence[Tensor | None], like: Tensor) -> Nodes:
    points, scores, contexts = [view.points.to(like.device) for view in views], [], []
    for view, where, maps in zip(views, points, attended, strict=True):
        if maps is None:
            offset, context = where.new_zeros(1, len(where)), where.new_zeros(1, len(where), 0)
        else:
            offset, context = read_attended(maps, transform(view.to_coarse, where)[None])
        scores.append(view.logits.to(like.device) + offset[0].clamp_min(-MOST_SUPPRESSION))
        contexts.append(context[0])
    logits = _stack(scores, SUPPRESSED)
    descriptors = _stack([view.descriptors.to(like, copy=True) for view in views])
    mean = F.normalize(reduce(torch.add, descriptors.unbind(2)).float(), dim=-1).to(like)
    context = (_stack(contexts) * CONTEXT_SHARPNESS**0.5).to(like)
    gain = SHARPNESS**0.5
    return Nodes(_stack(points), logits > SUPPRESSED, logits, descriptors.mul_(gain), mean.mul_(gain), context)


def select(nodes: Nodes, count: int) -> tuple[Nodes, Tensor]:
    """The nodes with the best attended scores, and their indices (P, count)."""
    index = nodes.scores.topk(min(whole_slots(count), nodes.scores.shape[1])).indices
    return Nodes(*(gather(values, index) for values in nodes)), index


def _solve(scgm: Scgm | None, a: Nodes, b: Nodes, candidates: Candidates | None, solver: str) -> Seeds:
    """The nearest solver takes no candidates."""
    if candidates is None:
        index_a, index_b, scores = mutual_neighbours(a, b)
        identity = torch.eye(2, dtype=scores.dtype, device=scores.device)
        return Seeds(index_a, index_b, scores, identity.expand(*scores.shape, 2, 2))
    scores = scgm(a, b, candidates) if scgm and solver == "scgm" else spectral_scores(candidates)
    return confirm(a.points, b.points, *choose(candidates.graph, scores, THRESHOLDS[solver]), rate=solver == "spectral")


def _row(batch: Batch, index: int) -> Batch:
    return type(batch)(*(values[index, None] for values in batch))


def run_pass(
    network: Network, scgm: Scgm | None, pairs: Sequence[tuple[View, View]], count: int, attention: bool, solver: str
) -> list[Pass]:
    """Match `count` keypoints of each view. The solver "auto" is SCGM, unless the spectral solver does better."""
    return _match_pools(scgm, pairs, *attend(network, pairs, attention), count, attention, solver)


def without_context(scgm: Scgm | None, found: Pass, count: int, solver: str) -> Pass:
    """The same pass, with attention only selecting the keypoints."""
    return _match_pools(scgm, [(found.view_a, found.view_b)], found.a, found.b, count, False, solver)[0]


def _match_pools(
    scgm: Scgm | None,
    pairs: Sequence[tuple[View, View]],
    pool_a: Nodes,
    pool_b: Nodes,
    count: int,
    context: bool,
    solver: str,
) -> list[Pass]:
    (a, chosen_a), (b, chosen_b) = select(pool_a, count), select(pool_b, count)
    if not context:
        a, b = (
            side._replace(context=side.mean.new_full((*side.valid.shape, 1), USUAL_CONTEXT**0.5)) for side in (a, b)
        )
    candidates = None if solver == "nearest" else find_candidates(a, b)

    def outcomes(name: str) -> list[Pass]:
        seeds = _solve(scgm, a, b, candidates, name)
        seeds = seeds._replace(index_a=gather(chosen_a, seeds.index_a), index_b=gather(chosen_b, seeds.index_b))
        return [
            Pass(*pairs[index], _row(pool_a, index), _row(pool_b, index), _row(seeds, index), name, strength)
            for index, strength in enumerate(seeds.confidence.sum(1).tolist())
        ]

    passes = outcomes(solver if solver != "auto" else "scgm" if scgm else "spectral")
    if solver == "auto" and scgm and any(found.strength < BELIEVED for found in passes):
        fallbacks = zip(passes, outcomes("spectral"), strict=True)
        return [new if old.strength < BELIEVED and new.strength > CONVINCING else old for old, new in fallbacks]
    return passes
