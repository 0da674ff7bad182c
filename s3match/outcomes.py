"""A pair's best pass so far, and comparing and merging passes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.batches import join, stack
from s3match.devices import upload
from s3match.features import Features
from s3match.graph.association import gather
from s3match.graph.seeds import Seeds
from s3match.pairing import BELIEVED, Pass

CONFLICT, APART = 0.04, 16.0  # of the keypoints that two passes both match, the share with partners this many px apart


class Attempt(NamedTuple):
    a: Features
    b: Features
    best: Pass


def _at_nodes(values: Tensor, index: Tensor, seeds: Seeds, nodes: int) -> Tensor:
    """The seeds' `values` (..., M) at their nodes (..., nodes), which are zero without a seed."""
    return values.new_zeros(*values.shape[:-1], nodes).scatter_add(-1, index, values * (seeds.confidence > 0))


def conflicts(firsts: Sequence[Pass], seconds: Sequence[Pass]) -> list[bool]:
    """Whether each two passes over the same views give keypoints different partners."""
    points, nodes = stack([found.b.points for found in firsts]), max(len(found.a.points) for found in firsts)
    first, second = (
        _at_nodes(seeds.index_b + 1, seeds.index_a, seeds, nodes)
        for seeds in (join([found.seeds for found in passes]) for passes in (firsts, seconds))
    )
    both = (first > 0) & (second > 0)
    distance = (gather(points, (first - 1) * both) - gather(points, (second - 1) * both)).norm(dim=-1)
    return ((distance > APART).sum(1) > CONFLICT * both.sum(1)).tolist()


def merge(stronger: Pass, weaker: Pass) -> Pass:
    """`stronger`, with the seeds of both: each alignment suits some surfaces better."""
    if weaker.strength < BELIEVED:
        return stronger
    own, other = stronger.seeds, weaker.seeds
    from_a, from_b = (
        upload((to.to_view @ np.linalg.inv(old.to_view))[:2, :2], own.linear.device, own.linear.dtype)
        for old, to in ((stronger.view_a, weaker.view_a), (weaker.view_b, stronger.view_b))
    )
    confidence = other.confidence
    for nodes, index, other_index in zip((stronger.a, stronger.b), own[:2], other[:2], strict=True):
        confidence = confidence * (_at_nodes(own.confidence, index, own, len(nodes.points))[other_index] == 0)
    other = other._replace(confidence=confidence, linear=from_b @ other.linear @ from_a)
    return stronger._replace(seeds=Seeds(*map(torch.cat, zip(own, other, strict=True))))
