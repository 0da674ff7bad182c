"""From pairs' matches to tracks, with one refined position for each keypoint.

A pair refines its own copy of a match, but COLMAP holds one position for a keypoint. Each match says that moving its
keypoint in a by δa calls for δb = linear · δa + shift in b. The moves that best satisfy all of a track's matches are
found by robust least squares, as in Dusmanu et al., "Multi-View Optimization of Local Feature Geometry".
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg
from scipy.spatial import KDTree

from s3match.sfm.photos import Photo

MAP_NEIGHBOURS = 12  # matches to which a local map is fitted
MAP_RIDGE = 0.05  # the pull of a local map towards the pair's overall one
DAMPING = 0.005  # the pull of a keypoint towards where it was detected, against 1 for a match
AGREEMENT = 0.3  # px at the usual size; a match that the rest of its track contradicts by this has half the weight
REWEIGHTINGS = 3
BLOCK = 400_000  # matches solved at a time

Pair = tuple[int, int]  # indices of photos


class Link(NamedTuple):
    """The K verified matches of a pair, best first; none if the pair is not believed."""

    indices: np.ndarray  # (K, 2) into the photos' keypoints
    scores: np.ndarray  # (K,)
    linear: np.ndarray  # (K, 2, 2) from steps in a's frame to steps in b's
    shifts: np.ndarray  # (K, 2) in b's frame
    found: int  # matches before verification

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class Scene:
    """What COLMAP and hloc are given."""

    photos: list[Photo]
    keypoints: list[np.ndarray]  # (N, 2) in each photo's frame, the first pixel centred on 0
    tracks: list[np.ndarray]  # (N,) each keypoint's track
    matches: dict[Pair, np.ndarray]  # (K, 2)


def local_maps(points_a: np.ndarray, points_b: np.ndarray) -> np.ndarray:
    """The linear maps (K, 2, 2) from a to b around each match."""
    if len(points_a) <= MAP_NEIGHBOURS:
        return np.tile(np.eye(2), (len(points_a), 1, 1))
    overall = np.linalg.lstsq(points_a - points_a.mean(0), points_b - points_b.mean(0))[0]
    around = KDTree(points_a).query(points_a, MAP_NEIGHBOURS)[1]
    steps_a, steps_b = (points[around] - points[:, None] for points in (points_a, points_b))
    spread = steps_a.mT @ steps_a
    ridge = MAP_RIDGE * spread.trace(axis1=1, axis2=2)[:, None, None] / 2 + 1e-3
    return np.linalg.solve(spread + ridge * np.eye(2), steps_a.mT @ steps_b + ridge * overall).mT


def join_tracks(
    counts: Sequence[int], matches: Mapping[Pair, np.ndarray]
) -> tuple[list[np.ndarray], dict[Pair, np.ndarray]]:
    """The track of each photo's `counts` keypoints, and which of each pair's matches lie within a track.

    Strong pairs join first, and a match that would give a track two keypoints in one photo is left out.
    """
    starts = np.cumsum([0, *counts])
    parent, kept = np.arange(starts[-1]), {}
    seen_in: list[tuple[int, ...]] = [own for photo, count in enumerate(counts) for own in [(photo,)] * count]

    def roots(nodes: np.ndarray) -> np.ndarray:
        while ((above := parent[nodes]) != nodes).any():
            nodes = above
        return nodes

    for pair in sorted(matches, key=lambda pair: -len(matches[pair])):
        nodes = matches[pair] + starts[list(pair)]
        ends = roots(nodes)
        for one, other in ends[ends[:, 0] != ends[:, 1]].tolist():
            # A match earlier in this pair may have merged one of the two away, which leaves it seen nowhere.
            if seen_in[one] and seen_in[other] and set(seen_in[one]).isdisjoint(seen_in[other]):
                if len(seen_in[one]) < len(seen_in[other]):
                    one, other = other, one
                parent[other], seen_in[one], seen_in[other] = one, seen_in[one] + seen_in[other], ()
        kept[pair] = np.equal(*roots(nodes).T)
    return np.split(roots(parent), starts[1:-1]), {pair: kept[pair] for pair in matches}


def build_scene(photos: list[Photo], keypoints: list[np.ndarray], links: Mapping[Pair, Link]) -> Scene:
    links = {pair: link for pair, link in links.items() if len(link)}
    counts = list(map(len, keypoints))
    tracks, kept = join_tracks(counts, {pair: link.indices for pair, link in links.items()})
    starts, positions = np.cumsum([0, *counts]), np.concatenate(keypoints)
    pixels = np.repeat(np.array([photo.pixel for photo in photos], np.float32), counts)
    blocks = -(-sum(map(len, links.values())) // BLOCK)
    in_block = [(labels % max(1, blocks)).astype(np.uint16) for labels in tracks]
    for block in range(blocks):
        chosen = {pair: kept[pair] & (in_block[pair[0]][link.indices[:, 0]] == block) for pair, link in links.items()}
        nodes = _joined(links[pair].indices[rows] + starts[list(pair)] for pair, rows in chosen.items())
        linear = _joined(links[pair].linear[rows] for pair, rows in chosen.items())
        shifts = _joined(links[pair].shifts[rows] for pair, rows in chosen.items())
        moved, ends = np.unique(nodes, return_inverse=True)
        positions[moved] += _moves(ends, linear.astype(float), shifts.astype(float), pixels[moved])
    matches = {pair: link.indices[kept[pair]] for pair, link in links.items() if kept[pair].any()}
    return Scene(photos, np.split(positions, starts[1:-1]), tracks, matches)


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts))


def _moves(ends: np.ndarray, linear: np.ndarray, shifts: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The moves (N, 2) of keypoints with threshold factors `pixels` (N,), from the matches `ends` (K, 2) among them."""
    count, axes = len(ends), np.arange(2)
    # Row 2k + i is axis i of δb - linear · δa, and the unknowns are in px at the usual size.
    columns = np.dstack([2 * ends[:, 1:] + axes, np.broadcast_to(2 * ends[:, :1, None] + axes, linear.shape)])
    values = np.dstack([np.ones((count, 2)), -linear * (pixels[ends[:, 0]] / pixels[ends[:, 1]])[:, None, None]])
    system = sparse.csr_array(
        (values.ravel(), columns.ravel(), 3 * np.arange(2 * count + 1)), (2 * count, 2 * len(pixels))
    )
    target = (shifts / pixels[ends[:, 1:]]).ravel()
    moves, weights = np.zeros(system.shape[1]), np.ones(count)
    for _ in range(REWEIGHTINGS):
        weighted = system.T @ sparse.diags_array(weights.repeat(2))
        normal = weighted @ system + DAMPING * sparse.eye_array(len(moves))
        moves = cg(normal, weighted @ target, moves, rtol=2e-3, M=sparse.diags_array(1 / normal.diagonal()))[0]
        weights = 1 / (1 + np.square(system @ moves - target).reshape(-1, 2).sum(1) / AGREEMENT**2)
    return moves.reshape(-1, 2) * pixels[:, None]
