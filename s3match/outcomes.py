"""Testing, comparing and merging the outcomes of passes."""

import numpy as np
import torch
from torch import Tensor

from s3match.graph.seeds import Seeds
from s3match.pairing import BELIEVED, Pass

CONFLICT, APART = 0.04, 16.0  # of the keypoints that two passes both match, the share with partners this many px apart
BLOCK = 256  # matches compared with all keypoints at once
WITNESSES = 128  # seeds
MARGIN = 1.0  # the logit by which a match must beat all rivals to stand out


def stands_out(found: Pass, index_a: Tensor, index_b: Tensor) -> Tensor:
    """Whether each match (M,) is clearly more alike than its keypoint in a is to any other place in b."""
    if len(index_a) > BLOCK:
        return torch.cat(
            [stands_out(found, *part) for part in zip(index_a.split(BLOCK), index_b.split(BLOCK), strict=True)]
        )
    logits, points = (found.a.mean[0, index_a] @ found.b.mean[0].mT).float(), found.b.points[0]
    distances = torch.cdist(points[index_b], points, compute_mode="donot_use_mm_for_euclid_dist")
    rivals = logits.masked_fill(distances < APART / 2, 0).amax(1)
    return logits.gather(1, index_b[:, None])[:, 0] > rivals + MARGIN


def distinctiveness(found: Pass) -> float:
    """The share of the best seeds that stand out. It is low on repeated structure."""
    confidence, best = found.seeds.confidence[0].topk(min(WITNESSES, found.seeds.confidence.shape[1]))
    index_a, index_b = (index[0, best[confidence > 0]] for index in found.seeds[:2])
    return stands_out(found, index_a, index_b).sum().item() / max(1, len(index_a))


def conflict(first: Pass, second: Pass) -> bool:
    """Whether two passes over the same views give keypoints different partners."""
    partners = first.a.points.new_full((2, *first.a.points.shape[1:]), torch.nan)
    for row, found in zip(partners, (first, second), strict=True):
        kept = found.seeds.confidence > 0
        row[found.seeds.index_a[kept]] = found.b.points[0, found.seeds.index_b[kept]]
    distance = (partners[0] - partners[1]).norm(dim=1)
    return bool((distance > APART).sum() > CONFLICT * distance.isfinite().sum())


def merge(stronger: Pass, weaker: Pass) -> Pass:
    """`stronger`, with the seeds of both: each alignment suits some surfaces better."""
    if weaker.strength < BELIEVED:
        return stronger
    from_a, from_b = (
        weaker.seeds.linear.new_tensor((to.to_view @ np.linalg.inv(old.to_view))[:2, :2])
        for old, to in ((stronger.view_a, weaker.view_a), (weaker.view_b, stronger.view_b))
    )
    own, other = stronger.seeds, weaker.seeds._replace(linear=from_b @ weaker.seeds.linear @ from_a)
    free = other.confidence > 0
    for index, other_index in (own.index_a, other.index_a), (own.index_b, other.index_b):
        free &= ~torch.isin(other_index, index[own.confidence > 0])
    other = other._replace(confidence=other.confidence * free)
    return stronger._replace(seeds=Seeds(*(torch.cat(parts, 1) for parts in zip(own, other, strict=True))))
