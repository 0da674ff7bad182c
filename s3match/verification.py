"""The last check of a pair's matches, against each other.

A patch of matches on the wrong copy of a window is smooth, and its pixels agree. What gives it away is that it breaks
the others' order or their epipolar geometry. A moving object does so too, but it looks like nothing else.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.coordinates import turn_of
from s3match.devices import upload
from s3match.geometry import SAMPLES, fundamental
from s3match.graph.association import gather
from s3match.graph.clusters import Clusters, find_clusters
from s3match.graph.construction import Nodes
from s3match.graph.edges import affinity, inverse, median_map
from s3match.graph.epipolar import epipolar_distance
from s3match.graph.order import crossings
from s3match.graph.rivals import stands_out
from s3match.graph.seeds import Seeds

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
UNIQUE, SMALLEST_SCENE = 0.9, 30  # that share for an object that outweighs the scene, and the scene's least matches
REFINED = (0.7, 0.03)  # σ of an edge between refined matches, as px + share of its length


class Verdict(NamedTuple):
    """Each is (P, M)."""

    kept: Tensor
    support: Tensor  # how many neighbours agree with the match to within a pixel or so
    distance: Tensor  # px from the common epipolar geometry; a moving object has the typical one


def verify(a: Nodes, b: Nodes, matches: Seeds, positions: Tensor, counted: Tensor) -> Verdict:
    """Only `counted` matches (P, M) are kept; the others just join clusters.

    `positions` (P, M, 4) and their local maps have one scale in both images.
    """
    clusters = find_clusters(positions, matches.linear, matches.confidence > 0)
    kept, suspect, distance = _judge(a, b, matches, positions, clusters, counted)
    losers = suspect & ~kept
    if (many := losers.sum(1, keepdim=True) >= SMALLEST_SCENE).any():
        # Winners that look like nothing else may be the moving object. The losers are then a scene of their own.
        witnesses = kept & ~suspect & many & (torch.arange(kept.shape[1], device=kept.device) % 3 == 0)
        alone = _stand_out(a, b, matches, witnesses).sum(1, keepdim=True) > UNIQUE * witnesses.sum(1, keepdim=True)
        if alone.any():
            scene, *_ = _judge(a, b, matches, positions, clusters, losers & alone)
            kept = kept | (scene & (scene.sum(1, keepdim=True) >= SMALLEST_SCENE))
    return Verdict(kept, affinity(clusters.edges, clusters.disagreement, REFINED).sum(2), distance)


def _judge(
    a: Nodes, b: Nodes, matches: Seeds, positions: Tensor, clusters: Clusters, counted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Which matches to keep, which are in clusters at odds with the main one, and their `Verdict.distance`."""
    present, scores, linear = matches.confidence > 0, matches.confidence * counted, matches.linear
    size = clusters.total(counted)

    def over_cluster(values: Tensor) -> Tensor:
        return clusters.total(values * counted) / size.clamp_min(1)

    def exceeds(flags: Tensor, share: float) -> Tensor:
        return (scores * flags).sum(1, keepdim=True) > share * scores.sum(1, keepdim=True)

    typical = median_map(linear, present)
    belief = scores * (size / size.amax(1, keepdim=True).clamp_min(1)).sqrt()
    crossed = over_cluster(crossings(positions, typical, belief)) > CROSSED
    if (contested := exceeds(crossed, CONTESTED)).any():
        belief = belief * over_cluster(_inliers(positions, counted, contested, TIGHT, SAMPLES))
        crossed = over_cluster(crossings(positions, typical, belief)) > CROSSED

    belief = belief * ~crossed
    distance, stray = _strays(positions, belief, counted)
    if (mixed := exceeds(stray & ~crossed, MIXED)).any():
        # All inliers count alike: a small second surface may be all that fixes the geometry beside a plane.
        inliers = _inliers(positions, counted & ~crossed, mixed, LOOSE, FEW_SAMPLES)
        distance, stray = _strays(positions, torch.where(mixed, inliers, belief), counted)
    lone = distance > LONE * gather(distance, clusters.neighbours).median(2).values
    suspect = (crossed | (over_cluster(stray) > 0.5)) & counted
    # Copies share their orientation, and a turned surface was matched in another view than the pass's descriptors.
    own_look = _stand_out(a, b, matches, suspect) | (turn_of(linear @ inverse(typical)[:, None]).abs() > TURNED)
    moving = (over_cluster(own_look) > OWN_LOOK) & (size >= SMALLEST_OBJECT)
    kept = counted & torch.where(suspect, moving, ~stray | ((scores > SURE) & ~lone))
    return kept, suspect, distance.where(~suspect, _median(distance, counted))


def _stand_out(a: Nodes, b: Nodes, matches: Seeds, asked: Tensor) -> Tensor:
    """Whether each match stands out. It is found out only where `asked`."""
    slots = asked.byte().topk(int(asked.sum(1).max())).indices
    answers = stands_out(a, b, matches.index_a.gather(1, slots), matches.index_b.gather(1, slots))
    return asked & asked.scatter(1, slots, answers)


def _strays(positions: Tensor, belief: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Each match's distance from the common epipolar geometry, and whether that is too far."""
    distance = epipolar_distance(positions, belief.square(), rounds=6)
    return distance, distance > (5 * _median(distance, counted)).clamp_min(STRAY)


def _median(values: Tensor, counted: Tensor) -> Tensor:
    return values.where(counted, torch.nan).nanmedian(1, keepdim=True).values


def _inliers(positions: Tensor, counted: Tensor, pairs: Tensor, threshold: float, samples: tuple[int, int]) -> Tensor:
    """`counted`, less RANSAC's outliers in the chosen `pairs` (P, 1)."""
    points, inliers = positions.numpy(force=True), counted.numpy(force=True).copy()
    for pair in np.flatnonzero(pairs.numpy(force=True)):
        own = points[pair, inliers[pair]]
        if model := fundamental(own[:, :2], own[:, 2:], threshold, samples):
            inliers[pair, np.flatnonzero(inliers[pair])] = model.inliers
    return upload(inliers, counted.device)
