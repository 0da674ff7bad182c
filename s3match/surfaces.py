"""Further surfaces. Matches on one wall alone leave the pose ambiguous, and one alignment suits only one surface.

When the camera circles a scene, floors and tables turn in the image, and walls do not. So the keypoints that the seeds
do not explain are tried again, turned. A surface that a few seeds touch can have an alignment of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.alignment import floor_turn, own_linear
from s3match.batches import join
from s3match.devices import upload
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.graph.modes import other_maps
from s3match.network.model import Network
from s3match.outcomes import Attempt
from s3match.pairing import Pass

CELLS = 12  # along the longer side
SPREAD = 0.4  # the share of keypoints in cells with seeds, from which a pair is left as it is
TURNS = (-38, 38)  # degrees
FEWEST, KEYPOINTS = 32, 768
SMALLEST_FACET = 5  # seeds


class Remainder(NamedTuple):
    pairs: list[tuple[View, View]]  # one for each turn; none if the seeds are well spread
    index_a: Tensor  # of their keypoints, into the pools
    index_b: Tensor

    def in_pools(self, found: Pass) -> Pass:
        """A pass over one of the pairs, with seeds that index the pools."""
        index_a, index_b = self.index_a[found.seeds.index_a], self.index_b[found.seeds.index_b]
        return found._replace(seeds=found.seeds._replace(index_a=index_a, index_b=index_b))


def facets(attempts: Sequence[Attempt], count: int) -> list[list[Attempt]]:
    """Each attempt again for up to `count` surfaces that its seeds touch, with the surface's map as typical."""
    seeds = join([attempt.best.seeds for attempt in attempts])
    known = upload(np.stack([attempt.best.typical for attempt in attempts]), seeds.linear.device, seeds.linear.dtype)
    maps, sizes = (values.numpy(force=True) for values in other_maps(seeds, known, count))
    return [
        [attempt._replace(best=attempt.best._replace(typical=linear)) for linear in own[large].astype(float)]
        for attempt, own, large in zip(attempts, maps, sizes >= SMALLEST_FACET, strict=True)
    ]


def _explained(features: Features, index: Tensor, confidence: Tensor) -> Tensor:
    """Whether each keypoint (N,) shares a cell with two of the seeds at `index`."""
    points = upload(features.view.points, index.device)
    x, y = (points * (CELLS / features.view.side)).long().clamp(0, CELLS - 1).unbind(1)
    cell = y * CELLS + x
    seeds = cell.new_zeros(CELLS**2).scatter_add(0, cell[index], (confidence > 0).long())
    return (seeds >= 2)[cell]


def _subset(view: View, index: Tensor) -> View:
    """These keypoints, described at the last scale alone."""
    points, logits, descriptors = (upload(values, index.device)[index] for values in view[:3])
    return view._replace(points=points, logits=logits, descriptors=descriptors[:, -1:])


def remainders(network: Network, attempts: Sequence[Attempt], scale: float) -> list[Remainder]:
    """Turned views of each pair's best keypoints far from its seeds."""
    explained = [
        (
            _explained(a, best.seeds.index_a, best.seeds.confidence),
            _explained(b, best.seeds.index_b, best.seeds.confidence),
        )
        for a, b, best in attempts
    ]
    counts = torch.stack([side.sum() for sides in explained for side in sides]).view(-1, 2).tolist()
    results = []
    for (a, b, best), sides, (count_a, count_b) in zip(attempts, explained, counts, strict=True):
        index_a, index_b = (
            side.sort(stable=True).indices[: min(KEYPOINTS, len(side) - count)]
            for side, count in zip(sides, (count_a, count_b), strict=True)
        )
        pairs = []
        if max(count_a / len(a), count_b / len(b)) <= SPREAD and min(len(index_a), len(index_b)) >= FEWEST:
            rest, linear = replace(b, view=_subset(b.view, index_b)), own_linear(b, best.view_b) * scale
            view_a = _subset(best.view_a, index_a)
            pairs = [(view_a, redescribe(network, rest, floor_turn(turn) @ linear, (1.0,))) for turn in TURNS]
        results.append(Remainder(pairs, index_a, index_b))
    return results
