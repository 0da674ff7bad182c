"""What follows a first pass: aligned views, the search, and further surfaces.

Each step takes all the pairs that need it as one batch.
"""

import weakref
from functools import lru_cache, partial, reduce
from operator import attrgetter

import numpy as np

from s3match import alignment, surfaces
from s3match.batches import nested, revise
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.outcomes import Attempt, conflicts, merge
from s3match.pairing import BELIEVED, Pairing, Pass
from s3match.settings import Settings

# Thresholds on a pass's strength, the expected number of right seeds.
HINT = 6.0  # enough to align the views and look again
FAIR = 0.035  # of the keypoints: enough not to search past the first round
SURE = 0.07  # of the keypoints: enough not to search
THOROUGH = 0.1  # of the keypoints: enough to end the deepest search on repeated structure
AMPLE = 0.15  # of the keypoints: enough not to align
CERTAIN = 0.2  # of the keypoints: enough not to check for a turn
RICH = 0.28  # of the keypoints: enough not to look for a second surface
PROMISE, SURFACE_PROMISE = 2.5, 5.5  # from which a hypothesis of the search, or a second surface, goes to the solver
HESITANT = 0.72  # the seeds' mean probability, under which a pair is tried again without context
REPEATED = 0.6  # the distinctiveness under which a pass may have matched the wrong copy, or a pattern unturned
SHORTLIST = 2  # hypotheses of each round of the search that go to the solver
KEPT_PROBES = 256  # views of the search, of about 0.4 MB, that later pairs with the same image use again
STRENGTH = attrgetter("strength")
SHEARED, STILL_SHEARED = 1.7, 1.45  # the ratio of the typical map's stretches, in a first pass and in an aligned one
FIRM = 0.93  # the seeds' mean probability, from which shear has done no harm
WAVERING = 0.62  # and under which even a strong pass may be a floor seen from another side
MOST_ALIGNED, GAIN = 3, 1.15  # passes in a row, and the factor of strength that earns the next


def _slides(found: Pass, shear: float) -> bool:
    """Whether seeds may have slid along edges. Descriptors survive a shear that moves keypoints."""
    return BELIEVED <= found.strength < FIRM * found.seed_count and bool(np.linalg.cond(found.typical) > shear)


def _wavers(found: Pass) -> bool:
    return found.strength < WAVERING * found.seed_count


class Retries:
    def __init__(self, pairing: Pairing, settings: Settings) -> None:
        self.pairing, self.network, self.settings = pairing, pairing.network, settings
        self.count, self.rounds = settings.graph_keypoints, alignment.hypotheses(settings.search)
        self._probes = lru_cache(KEPT_PROBES)(
            lambda features, warp: alignment.probe(pairing.network, features(), np.reshape(warp, (2, 2)))
        )

    def __call__(self, attempts: list[Attempt]) -> list[Attempt]:
        attempts = self._realign(attempts)
        if self.settings.search:
            attempts = self._search(attempts)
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
        return [hint._replace(best=new) for hint, new in zip(hints, self.pairing.run(views, self.count), strict=True)]

    def _realign(self, attempts: list[Attempt]) -> list[Attempt]:
        """A second pass, where it is likely to pay."""

        def pays(found: Pass) -> bool:
            if _slides(found, SHEARED):
                return True
            if AMPLE / 2 < found.strength / self.count < AMPLE:
                return not alignment.is_aligned(found.typical)
            return HINT <= found.strength < AMPLE * self.count

        return revise(self._converge, attempts, [pays(attempt.best) for attempt in attempts])

    def _converge(self, attempts: list[Attempt], passes: int = MOST_ALIGNED) -> list[Attempt]:
        """Aligned passes while they gain and shear remains. Seeds that slide understate it, so one is seldom enough."""
        merged, again = [], []
        for old, (_, _, new) in zip(attempts, self._aligned(attempts), strict=True):
            merged.append(old._replace(best=merge(*sorted((old.best, new), key=STRENGTH, reverse=True))))
            again.append(passes > 1 and new.strength > GAIN * old.best.strength and _slides(new, STILL_SHEARED))
        return revise(partial(self._converge, passes=passes - 1), merged, again)

    def _search(self, attempts: list[Attempt]) -> list[Attempt]:
        """Each round's warps, for the pairs that are still weak."""
        weak = [self._is_weak(best, 0) for _, _, best in attempts]
        doubtful = [i for i, (_, _, best) in enumerate(attempts) if not weak[i] and self._is_repeated(best)]
        turned = alignment.look_turned(self.network, [attempts[index][:2] for index in doubtful])
        for index, flag in zip(doubtful, turned, strict=True):
            weak[index] = flag
        for depth, warps in enumerate(self.rounds):
            floor = depth == alignment.FLOOR_ROUND
            chosen = [flag or (floor and _wavers(best)) for flag, (_, _, best) in zip(weak, attempts, strict=True)]
            attempts = revise(partial(self._try, warps=warps), attempts, chosen)
            weak = [flag and self._is_weak(best, depth + 1) for flag, (_, _, best) in zip(weak, attempts, strict=True)]
        return attempts

    def _is_repeated(self, found: Pass) -> bool:
        return found.strength < CERTAIN * self.count and found.distinctiveness < REPEATED

    def _is_weak(self, found: Pass, depth: int) -> bool:
        share = THOROUGH if self.settings.search > 1 and self._is_repeated(found) else FAIR if depth else SURE
        fell_back = found.solver != self.pairing.first_solver
        return fell_back or found.strength < share * max(self.count, alignment.PROBE_KEYPOINTS)

    def _try(self, attempts: list[Attempt], warps: list[alignment.Warps]) -> list[Attempt]:
        """Small views under all `warps`; the solver on the most promising; full views under the best of those."""

        def probe(features: Features, warp: np.ndarray) -> View:
            return self._probes(weakref.ref(features), tuple(warp.flat))

        views = [[(probe(a, warp_a), probe(b, warp_b)) for warp_a, warp_b in warps] for a, b, _ in attempts]
        ranked = alignment.promising(self.network, views, PROMISE)
        shortlists = [pairs[: SHORTLIST * self.settings.search] for pairs in ranked]
        hints = list(attempts)
        for index, passes in enumerate(nested(partial(self.pairing.run, count=alignment.PROBE_KEYPOINTS), shortlists)):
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
        plain = self.pairing.without_context(passes, self.count)
        return [
            old._replace(best=new) if differs and new.strength > max(BELIEVED, old.best.strength / 2) else old
            for old, new, differs in zip(attempts, plain, conflicts(passes, plain), strict=True)
        ]

    def _explore(self, attempts: list[Attempt]) -> list[Attempt]:
        """With the seeds of a second surface, where there is one."""
        rests = surfaces.remainders(self.network, attempts, self.settings.scales[-1])
        turns = alignment.promising(self.network, [rest.pairs for rest in rests], SURFACE_PROMISE)
        found = nested(partial(self.pairing.run, count=surfaces.KEYPOINTS), [pairs[:1] for pairs in turns])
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
