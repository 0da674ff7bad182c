"""The last check of a pair's matches, against each other.

A patch of matches on the wrong copy of a window is smooth, and its pixels agree. What gives it away is that it breaks
the others' order or their epipolar geometry. A moving object does so too, but it looks like nothing else.
"""

import torch
from torch import Tensor

from s3match.coordinates import turn_of
from s3match.geometry import SAMPLES, fundamental
from s3match.graph.association import gather
from s3match.graph.clusters import cluster_sum, find_clusters
from s3match.graph.edges import inverse
from s3match.graph.epipolar import epipolar_distance
from s3match.graph.neighbours import nearest
from s3match.graph.order import crossings
from s3match.graph.seeds import Seeds
from s3match.outcomes import stands_out
from s3match.pairing import Pass

NEIGHBOURS = 12
CROSSED = 0.1  # the share of other matches that a cluster may cross
CONTESTED = 0.15  # the share of matches in crossed clusters, from which RANSAC decides between the sides
TIGHT = 0.5  # px, RANSAC's threshold; a looser one fits both sides
STRAY = 2.5  # px from the common epipolar geometry, or five times the median if that is more
MIXED = 0.04  # the share of strays from which the fit may be wrong, and RANSAC starts it again
LOOSE, FEW_SAMPLES = 1.5, (100, 300)  # of that RANSAC; px
LONE = 3.0  # times its neighbours' median distance; under it, a sure match is taken to be off by lens distortion
SURE = 0.9  # the score of such a match
TURNED = 40.0  # degrees from the typical map
OWN_LOOK, SMALLEST_OBJECT = 0.7, 8  # the share of a moving object's matches that stand out, and their least number


def verify(found: Pass, matches: Seeds, positions: Tensor) -> Tensor:
    """Which of M matches to keep. `positions` (M, 4) and their local maps have one scale in both images."""
    positions, scores, linear = positions[None], matches.confidence[None], matches.linear[None]
    neighbours = nearest(positions, positions, torch.ones_like(scores, dtype=torch.bool), NEIGHBOURS)
    clusters, counted = find_clusters(positions, linear, neighbours), scores > 0
    size = cluster_sum(counted.to(scores.dtype), clusters)

    def over_cluster(values: Tensor) -> Tensor:
        return cluster_sum(values.to(scores.dtype) * counted, clusters) / size.clamp_min(1)

    typical, belief = linear.median(1).values, scores * (size / size.amax().clamp_min(1)).sqrt()
    crossed = over_cluster(crossings(positions, typical, belief)) > CROSSED
    if (scores * crossed).sum() > CONTESTED * scores.sum():
        belief = belief * over_cluster(_inliers(positions, counted, TIGHT, SAMPLES))
        crossed = over_cluster(crossings(positions, typical, belief)) > CROSSED

    distance, stray = _strays(positions, belief * ~crossed, counted)
    if (scores * (stray & ~crossed)).sum() > MIXED * scores.sum():
        # All inliers count alike: a small second surface may be all that fixes the geometry beside a plane.
        inliers = _inliers(positions, counted & ~crossed, LOOSE, FEW_SAMPLES)
        distance, stray = _strays(positions, inliers.to(scores.dtype), counted)
    lone = distance > LONE * gather(distance, neighbours).median(2).values
    suspect = (crossed | (over_cluster(stray) > 0.5)) & counted
    own_look = suspect.masked_scatter(suspect, stands_out(found, *(index[suspect[0]] for index in matches[:2])))
    # Copies share their orientation, and a turned surface was matched in another view than the pass's descriptors.
    own_look |= turn_of(linear @ inverse(typical)[:, None]).abs() > TURNED
    moving = (over_cluster(own_look) > OWN_LOOK) & (size >= SMALLEST_OBJECT)
    return torch.where(suspect, moving, ~stray | ((scores > SURE) & ~lone))[0]


def _strays(positions: Tensor, belief: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Each match's distance from the common epipolar geometry, and whether that is too far."""
    distance = epipolar_distance(positions, belief.square(), rounds=6)
    return distance, distance > (5 * distance.where(counted, torch.nan).nanmedian()).clamp_min(STRAY)


def _inliers(positions: Tensor, counted: Tensor, threshold: float, samples: tuple[int, int]) -> Tensor:
    points = positions[counted].numpy(force=True)
    model = fundamental(points[:, :2], points[:, 2:], threshold, samples)
    return counted if model is None else counted.masked_scatter(counted, counted.new_tensor(model.inliers))
