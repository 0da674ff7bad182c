"""Seeds on the wrong copy of a window, found by the right copy: the larger surface around them predicts where it is.

Epipolar geometry cannot tell the two apart when the camera moves along the row of windows.
"""

import torch

from s3match.graph.association import gather
from s3match.graph.clusters import find_clusters
from s3match.graph.construction import Nodes
from s3match.graph.edges import squared_norm
from s3match.graph.growth import predict, similarity
from s3match.graph.rivals import ELSEWHERE
from s3match.graph.seeds import Seeds

LARGE = 0.5  # of the largest cluster; such clusters predict, and the others are tested
MARGIN = 2.5  # the logit by which a predicted partner may be less alike than the seed's own
OUTVOTED = 0.3  # the share of a cluster's seeds with such a partner; many keypoints have none even on the right copy


def without_wrong_copies(a: Nodes, b: Nodes, seeds: Seeds, side_b: int) -> Seeds:
    """`side_b` bounds the coordinates of b's points."""
    valid, points_a, points_b = seeds.confidence > 0, gather(a.points, seeds.index_a), gather(b.points, seeds.index_b)
    clusters = find_clusters(torch.cat([points_a, points_b], -1), seeds.linear, valid)
    size = clusters.total(valid)
    small = valid & (size < LARGE * size.amax(1, keepdim=True))
    slots = small.byte().topk(max(1, int(small.sum(1).max()))).indices
    index_a, index_b = seeds.index_a.gather(1, slots), seeds.index_b.gather(1, slots)
    large, looks = seeds._replace(confidence=seeds.confidence * ~small), gather(a.mean, index_a)
    rival = predict(a, b, large, side_b, gather(points_a, slots), looks)
    as_good = rival.logit > similarity(looks, b, index_b[..., None])[..., 0] - MARGIN
    elsewhere = squared_norm(gather(b.points, rival.index_b) - gather(points_b, slots)) > ELSEWHERE**2
    votes = small & small.scatter(1, slots, (rival.merit > 0) & as_good & elsewhere)
    return seeds._replace(confidence=seeds.confidence * (clusters.total(votes) < OUTVOTED * size))
