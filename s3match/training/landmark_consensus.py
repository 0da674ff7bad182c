"""Model-made labels between different objects: the head's own matches, where they agree around cycles."""

from collections import defaultdict
from itertools import permutations

import numpy as np
import torch
from torch.nn import functional as F

from s3match.landmarks.head import Head
from s3match.landmarks.matching import View, match_views, stack_views
from s3match.training.landmark_pairs import Link
from s3match.training.landmark_views import Views

NEIGHBOURS = 10  # similar objects that each one is matched to
MIN_PATHS = 3  # through third objects, for two objects to be linked
MAJORITY = 0.6  # of those paths, for two landmarks to be linked
MIN_LANDMARKS = 4
CHUNK = 32  # pairs


def _plain(item: Views) -> View:
    return View(item.patches[0], item.points[0])


def similar_pairs(objects: list[Views]) -> list[tuple[int, int]]:
    """Each object that has landmarks, with those that look most like it. No class is read."""
    given = [index for index, item in enumerate(objects) if item.given]
    if len(given) < 2:
        return []
    looks = F.normalize(
        torch.cat([stack_views([_plain(objects[index])]).features.mean((1, 2)) for index in given]), dim=-1
    )
    nearest = (looks @ looks.T).topk(min(NEIGHBOURS + 1, len(given))).indices.tolist()
    return sorted({(given[min(a, b)], given[max(a, b)]) for a, row in enumerate(nearest) for b in row if a != b})


def cycle_consistent(matches: list[Link], counts: list[int]) -> list[Link]:
    """Links from a to b where most of the paths a → c → b agree, given how many landmarks each object has.

    These reach pairs too unlike to have been matched directly, and correct direct matches that the rest outvote.
    """
    towards: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for a, b, nodes in matches:
        matrix = np.zeros((counts[a], counts[b]))
        matrix[tuple(nodes.T)] = 1
        towards[a][b], towards[b][a] = matrix, matrix.T
    paths = defaultdict(list)
    for middle in towards.values():
        for a, b in permutations(middle, 2):
            paths[a, b].append(middle[a].T @ middle[b])
    agreed = [
        Link(*pair, np.argwhere(np.mean(votes, 0) > MAJORITY))
        for pair, votes in paths.items()
        if len(votes) >= MIN_PATHS
    ]
    return [link for link in agreed if len(link.nodes) >= MIN_LANDMARKS]


def find_links(head: Head, objects: list[Views]) -> list[Link]:
    pairs, matches = similar_pairs(objects), []
    for start in range(0, len(pairs), CHUNK):
        chunk = pairs[start : start + CHUNK]
        a, b = ([_plain(objects[pair[side]]) for pair in chunk] for side in (0, 1))
        # Without the encoder, so that it cannot confirm its own mistakes.
        found = match_views(head, a, b, outliers=False, informed_share=0)
        matches += [Link(*pair, nodes) for pair, nodes in zip(chunk, found, strict=True)]
    return cycle_consistent(matches, [item.points.shape[1] for item in objects])
