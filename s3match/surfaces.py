"""A look for a second surface. When the camera circles a scene, floors and tables turn in the image, and walls do not.

Matches on one wall alone leave the pose ambiguous, so the keypoints that they do not explain are tried again, turned.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from s3match.alignment import own_linear
from s3match.coordinates import rotation
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.network.model import Network
from s3match.pairing import Pass

CELLS = 12  # along the longer side
SPREAD = 0.4  # the share of keypoints in cells with seeds, from which a pair is left as it is
TURNS = (-38, 38)  # degrees
FEWEST, KEYPOINTS = 32, 768


class Remainder(NamedTuple):
    pairs: list[tuple[View, View]]  # one for each turn
    index_a: Tensor  # of their keypoints, into the pools
    index_b: Tensor


def _explained(features: Features, seeds: Tensor) -> Tensor:
    """Whether each keypoint (N,) shares a cell with two of the keypoints `seeds`."""
    x, y = (features.view.points.to(seeds.device) * (CELLS / features.view.side)).long().clamp(0, CELLS - 1).unbind(1)
    cell = y * CELLS + x
    return (torch.bincount(cell[seeds], minlength=CELLS**2) >= 2)[cell]


def _subset(view: View, index: Tensor) -> View:
    """These keypoints, described at the last scale alone."""
    index = index.to(view.points.device)
    return view._replace(points=view.points[index], logits=view.logits[index], descriptors=view.descriptors[index, -1:])


def remainder(network: Network, a: Features, b: Features, found: Pass, scale: float) -> Remainder | None:
    """Turned views of the best keypoints far from the seeds of `found`, or None if those are well spread."""
    seeds = found.seeds.confidence > 0
    explained = _explained(a, found.seeds.index_a[seeds]), _explained(b, found.seeds.index_b[seeds])
    if max(side.float().mean().item() for side in explained) > SPREAD:
        return None
    index_a, index_b = ((~side).nonzero()[:KEYPOINTS, 0] for side in explained)
    if min(len(index_a), len(index_b)) < FEWEST:
        return None
    rest, linear = replace(b, view=_subset(b.view, index_b)), own_linear(b, found.view_b)
    turned = (redescribe(network, rest, rotation(turn) @ linear * scale, (1.0,)) for turn in TURNS)
    view_a = _subset(found.view_a, index_a)
    return Remainder([(view_a, view) for view in turned], index_a, index_b)
