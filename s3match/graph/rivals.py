"""Whether matches look unlike every other place. On repeated structure, few do."""

import torch
from torch import Tensor

from s3match.graph.association import gather
from s3match.graph.construction import Nodes
from s3match.graph.seeds import Seeds

ELSEWHERE = 8.0  # px from a match's point in b, where rivals begin
MARGIN = 1.0  # the logit by which a match must beat all rivals to stand out
BLOCK = 256  # matches compared with all keypoints at once
WITNESSES = 128  # seeds


def stands_out(a: Nodes, b: Nodes, index_a: Tensor, index_b: Tensor) -> Tensor:
    """Whether each match (P, M) is clearly more alike than its keypoint in a is to any other place in b."""
    x, y = b.points.movedim(-1, 0).contiguous()
    parts = []
    for own, partner in zip(index_a.split(BLOCK, 1), index_b.split(BLOCK, 1), strict=True):
        logits = (gather(a.mean, own) @ b.mean.mT).float()
        bar = logits.gather(2, partner[..., None])[..., 0] - MARGIN
        across, down = (values[:, None] - values.gather(1, partner)[..., None] for values in (x, y))
        parts.append(logits.mul_(across.square_().addcmul_(down, down).ge_(ELSEWHERE**2)).amax(2) < bar)
    return torch.cat(parts, 1)


def distinctiveness(a: Nodes, b: Nodes, seeds: Seeds) -> Tensor:
    """The share (P,) of the best seeds that stand out."""
    confidence, best = seeds.confidence.topk(min(WITNESSES, seeds.confidence.shape[1]))
    distinct = stands_out(a, b, gather(seeds.index_a, best), gather(seeds.index_b, best)) & (confidence > 0)
    return distinct.sum(1).to(confidence.dtype) / (confidence > 0).sum(1).clamp_min(1)
