"""Which pairs are matched, and which of them earn the matcher's costly retries."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations, pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from s3match.sfm.collection import Collection
from s3match.sfm.options import PAIRINGS, Options
from s3match.sfm.retrieval import most_similar
from s3match.sfm.tracks import Link, Pair

EXHAUSTIVE_PHOTOS = 7  # up to this many, "auto" matches all pairs
NEIGHBOURS = 20  # of each photo in retrieval
FEWEST_NEIGHBOURS, PHOTOS_PER_NEIGHBOUR = 4, 5  # in "auto", a smaller set gets fewer
SHORTLIST = 3  # photos ranked for each neighbour
NEXT_FRAMES = 5
STURDY = 60  # verified matches
RETRY_ROUNDS, FRUITLESS_ROUNDS = 6, 2
RETRIES, PHOTOS_PER_RETRY = 2, 4  # in a round: for each loose part, and one more for so many of its photos


def match_pairs(collection: Collection, options: Options, listed: list[Pair]) -> dict[Pair, Link]:
    """The outcome for each pair that was tried. `listed` holds those of the user's file, if there is one."""
    count = len(collection.photos)
    if options.pairs not in PAIRINGS:
        first = collection.ordered(listed)
    elif options.pairs == "sequential":
        reach = options.neighbours or NEXT_FRAMES
        first = collection.ordered((a, b) for a in range(count) for b in range(a + 1, min(count, a + 1 + reach)))
    elif options.pairs == "exhaustive" or (options.pairs == "auto" and count <= EXHAUSTIVE_PHOTOS):
        first = collection.ordered(combinations(range(count), 2))
    else:
        fitting = np.clip(count // PHOTOS_PER_NEIGHBOUR, FEWEST_NEIGHBOURS, NEIGHBOURS)
        first, scores = retrieve(collection, options.neighbours or (fitting if options.pairs == "auto" else NEIGHBOURS))
        return _join(collection, collection.match(first), scores)
    return _join(collection, collection.match(first), dict.fromkeys(first, 0.0))


def retrieve(collection: Collection, neighbours: int) -> tuple[list[Pair], dict[Pair, float]]:
    """The pairs of each photo with its likeliest partners, and the scores of all that were ranked."""
    count, length = len(collection.photos), SHORTLIST * max(neighbours, NEIGHBOURS)
    shortlist: Iterable[Pair] = combinations(range(count), 2)
    if count > length + 1:
        shortlist = [*most_similar(collection.global_descriptors(), length), *pairwise(range(count))]
    scores, chosen = collection.screen(shortlist), []
    ranks: Counter[int] = Counter()
    for pair in sorted(scores, key=lambda pair: -scores[pair]):
        if min(ranks[pair[0]], ranks[pair[1]]) < neighbours:
            chosen.append(pair)
        ranks.update(pair)
    return chosen, scores


def parts(count: int, pairs: Iterable[Pair]) -> np.ndarray:
    """The connected part (count,) that each photo lies in."""
    a, b = np.array(list(pairs), int).reshape(-1, 2).T
    return connected_components(sparse.coo_array((np.ones(len(a)), (a, b)), (count, count)), directed=False)[1]


def _join(collection: Collection, links: dict[Pair, Link], candidates: Mapping[Pair, float]) -> dict[Pair, Link]:
    """Retry candidates that would tie loose photos, or groups of them, to the rest."""
    retried: set[Pair] = set()
    fruitless = 0
    for _ in range(RETRY_ROUNDS):
        wanted = _bridges(len(collection.photos), links, {p: s for p, s in candidates.items() if p not in retried})
        outcomes = collection.match(wanted, retry=True)
        fruitless += not any(len(link) > len(links.get(pair, ())) for pair, link in outcomes.items())
        links |= {pair: max(links.get(pair, link), link, key=len) for pair, link in outcomes.items()}
        retried.update(wanted)
        if not wanted or fruitless == FRUITLESS_ROUNDS:
            break
    return dict(sorted(links.items()))


def _bridges(count: int, links: Mapping[Pair, Link], candidates: Mapping[Pair, float]) -> list[Pair]:
    partners, sturdy = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for (a, b), link in links.items():
        for graph in [partners] * (len(link) > 0) + [sturdy] * (len(link) >= STURDY):
            graph[a].add(b)
            graph[b].add(a)
    # A photo is placed from points that two others see, so only triangles hold a model together.
    part = parts(count, ((a, b) for a in range(count) for b in sturdy[a] if count == 2 or sturdy[a] & sturdy[b]))
    sizes = np.bincount(part)
    allowance = RETRIES + sizes // PHOTOS_PER_RETRY

    def promise(pair: Pair) -> tuple[bool, int, bool, float]:
        a, b = pair  # descriptors miss a turned view, which shared partners or the files' order still suggest
        return b in partners[a], len(partners[a] & partners[b]), abs(a - b) == 1, candidates[pair]

    chosen = []
    loose = [(a, b) for a, b in candidates if part[a] != part[b] and b not in sturdy[a]]
    for pair in sorted(loose, key=promise, reverse=True):
        smaller = min(part[list(pair)], key=lambda label: (sizes[label], -allowance[label]))
        if allowance[smaller] > 0:
            allowance[smaller] -= 1
            chosen.append(pair)
    return chosen
