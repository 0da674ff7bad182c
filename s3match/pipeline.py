"""The whole way from pairs of features to their matches. Each step takes all the pairs that need it as one batch."""

import weakref
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from operator import attrgetter

import numpy as np

from s3match import alignment, surfaces
from s3match.batches import nested, revise
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.finishing import finish
from s3match.graph.scgm import Scgm
from s3match.matches import Found
from s3match.network.model import Network
from s3match.outcomes import Attempt, conflicts, merge
from s3match.pairing import BELIEVED, Pass, run_pass, without_context
from s3match.settings import Settings

# Thresholds on a pass's strength, the expected number of right seeds.
HINT = 6.0  # enough to align the views and look again
FAIR = 0.035  # of the keypoints: enough not to search past the first round
SURE = 0.07  # of the keypoints: enough not to search
THOROUGH = 0.1  # of the keypoints: enough to end the deepest search on repeated structure
AMPLE = 0.15  # of the keypoints: enough not to align
CERTAIN = 0.2  # of the keypoints: enough not to check for a turn
RICH = 0.28  # of the keypoints: enough not to look for a second surface
EVIDENCE = 19.8  # below which a finished result is dropped, in a graph of 1,024 keypoints
PROMISE, SURFACE_PROMISE = 2.5, 5.5  # from which a hypothesis of the search, or a second surface, goes to the solver
HESITANT = 0.72  # the seeds' mean probability, under which a pair is tried again without context
# Thresholds on a pass's distinctiveness.
REPEATED = 0.6  # under it, the pass may have matched the wrong copy, or a symmetric pattern unturned
TILES = 0.1  # under it, any shift fits as well, and the result is dropped
SHORTLIST = 2  # hypotheses of each round of the search that go to the solver
KEPT_PROBES = 256  # views of the search, of about 0.4 MB, that later pairs with the same image use again
STRENGTH = attrgetter("strength")


class Pipeline:
    """The matching of one call, in any number of batches."""

    def __init__(self, network: Network, scgm: Scgm | None, settings: Settings, solver: str) -> None:
        self.network, self.scgm, self.settings, self.solver = network, scgm, settings, solver
        self.count = settings.max_keypoints if solver == "nearest" else settings.graph_keypoints
        self._probes = lru_cache(KEPT_PROBES)(
            lambda features, warp: alignment.probe(network, features(), np.reshape(warp, (2, 2)))
        )

    def match(self, pairs: Sequence[tuple[Features, Features]]) -> list[Found]:
        """Images with no common view get no matches."""
        passes = self._run([(a.view, b.view) for a, b in pairs], self.count)
        attempts = [Attempt(*pair, first) for pair, first in zip(pairs, passes, strict=True)]
        if self.solver == "nearest":
            return [found for found, _ in finish(attempts, self.settings)]
        if self.settings.align:
            attempts = revise(self._retry, attempts, [min(len(a), len(b)) >= BELIEVED for a, b in pairs])

        # Chance agreement grows with the graph.
        chances = [(min(len(a), len(b), self.count) / alignment.PROBE_KEYPOINTS) ** 0.5 for a, b in pairs]
        believed = [
            index
            for index, (_, _, best) in enumerate(attempts)
            if best.strength >= BELIEVED * max(1, chances[index]) and best.distinctiveness > TILES
        ]
        results = [Found.nothing(attempt.best.solver) for attempt in attempts]
        for index, (found, evidence) in zip(
            believed, finish([attempts[i] for i in believed], self.settings), strict=True
        ):
            if evidence >= max(BELIEVED, EVIDENCE * chances[index]):
                results[index] = found
        return results

    def _run(self, pairs: Sequence[tuple[View, View]], count: int) -> list[Pass]:
        return run_pass(self.network, self.scgm, pairs, count, self.settings.attention, self.solver)

    def _retry(self, attempts: list[Attempt]) -> list[Attempt]:
        attempts = self._search(self._realign(attempts), alignment.hypotheses(self.settings.search))
        if self.settings.search:
            attempts = revise(self._disambiguate, attempts, [self._is_hesitant(best) for _, _, best in attempts])
            modest = [BELIEVED <= best.strength < RICH * self.count for _, _, best in attempts]
            attempts = revise(self._explore, attempts, modest)
        if self.settings.facets:
            attempts = revise(self._align_facets, attempts, [best.strength >= BELIEVED for _, _, best in attempts])
        return attempts

    def _aligned(self, hints: list[Attempt]) -> list[Attempt]:
        """New passes, in the views that each hint's pass lays on each other."""

        def view(features: Features, warp: np.ndarray | None) -> View:
            return features.view if warp is None else redescribe(self.network, features, warp, self.settings.scales)

        warps = [alignment.aligning_warps(*hint) for hint in hints]
        views = [(view(a, warp_a), view(b, warp_b)) for (a, b, _), (warp_a, warp_b) in zip(hints, warps, strict=True)]
        return [hint._replace(best=new) for hint, new in zip(hints, self._run(views, self.count), strict=True)]

    def _realign(self, attempts: list[Attempt]) -> list[Attempt]:
        """A second pass, where it is likely to pay."""

        def pays(found: Pass) -> bool:
            ample = AMPLE * self.count
            return HINT <= found.strength < ample and not (
                found.strength > ample / 2 and alignment.is_aligned(found.typical)
            )

        def merged(weak: list[Attempt]) -> list[Attempt]:
            both = zip(weak, self._aligned(weak), strict=True)
            return [
                old._replace(best=merge(*sorted((old.best, new.best), key=STRENGTH, reverse=True))) for old, new in both
            ]

        return revise(merged, attempts, [pays(attempt.best) for attempt in attempts])

    def _search(
        self, attempts: list[Attempt], rounds: list[list[alignment.Warps]], first: bool = True
    ) -> list[Attempt]:
        """Each round's warps, on the pairs that are still weak."""
        if not rounds:
            return attempts
        weak = [self._is_weak(attempt.best, first) for attempt in attempts]
        if first and (
            doubtful := [i for i, (_, _, best) in enumerate(attempts) if not weak[i] and self._is_repeated(best)]
        ):
            for index, turned in zip(
                doubtful, alignment.look_turned(self.network, [attempts[i][:2] for i in doubtful]), strict=True
            ):
                weak[index] = turned
        return revise(lambda rest: self._search(self._try(rest, rounds[0]), rounds[1:], False), attempts, weak)

    def _is_repeated(self, found: Pass) -> bool:
        return found.strength < CERTAIN * self.count and found.distinctiveness < REPEATED

    def _is_weak(self, found: Pass, first: bool) -> bool:
        share = THOROUGH if self.settings.search > 1 and self._is_repeated(found) else SURE if first else FAIR
        fell_back = self.scgm is not None and self.solver == "auto" and found.solver == "spectral"
        return fell_back or found.strength < share * max(self.count, alignment.PROBE_KEYPOINTS)

    def _try(self, attempts: list[Attempt], warps: list[alignment.Warps]) -> list[Attempt]:
        """Small views under all `warps`; the solver on the most promising; full views under the best of those."""

        def probe(features: Features, warp: np.ndarray) -> View:
            return self._probes(weakref.ref(features), tuple(warp.flat))

        views = [[(probe(a, warp_a), probe(b, warp_b)) for warp_a, warp_b in warps] for a, b, _ in attempts]
        shortlists = [
            pairs[: SHORTLIST * self.settings.search] for pairs in alignment.promising(self.network, views, PROMISE)
        ]
        hints = list(attempts)
        for index, passes in enumerate(nested(partial(self._run, count=alignment.PROBE_KEYPOINTS), shortlists)):
            if passes and (hint := max(passes, key=STRENGTH)).strength >= max(HINT, hints[index].best.strength / 4):
                hints[index] = hints[index]._replace(best=hint)
        followed = [hint is not attempt for hint, attempt in zip(hints, attempts, strict=True)]
        found = revise(lambda useful: self._realign(self._aligned(useful)), hints, followed)
        return [max(both, key=attrgetter("best.strength")) for both in zip(attempts, found, strict=True)]

    def _is_hesitant(self, found: Pass) -> bool:
        """Many hesitant seeds mean repeated structure. Context may then have aligned the wrong windows."""
        hesitant = SURE * self.count <= found.strength < HESITANT * found.seed_count
        return self.settings.attention and hesitant and found.distinctiveness < REPEATED

    def _disambiguate(self, attempts: list[Attempt]) -> list[Attempt]:
        passes = [attempt.best for attempt in attempts]
        plain = without_context(self.scgm, passes, self.count, self.solver)
        return [
            old._replace(best=new) if differs and new.strength > max(BELIEVED, old.best.strength / 2) else old
            for old, new, differs in zip(attempts, plain, conflicts(passes, plain), strict=True)
        ]

    def _explore(self, attempts: list[Attempt]) -> list[Attempt]:
        """With the seeds of a second surface, where there is one."""
        rests = surfaces.remainders(self.network, attempts, self.settings.scales[-1])
        turns = alignment.promising(self.network, [rest.pairs for rest in rests], SURFACE_PROMISE)
        found = nested(partial(self._run, count=surfaces.KEYPOINTS), [pairs[:1] for pairs in turns])
        return [
            attempt._replace(best=merge(attempt.best, rest.in_pools(passes[0]))) if passes else attempt
            for attempt, rest, passes in zip(attempts, rests, found, strict=True)
        ]

    def _align_facets(self, attempts: list[Attempt]) -> list[Attempt]:
        found = nested(self._aligned, surfaces.facets(attempts, self.settings.facets))
        return [
            attempt._replace(best=reduce(merge, (facet.best for facet in facets), attempt.best))
            for attempt, facets in zip(attempts, found, strict=True)
        ]
