"""The whole way from two images' features to their matches: passes, retries, growth and refinement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from s3match import alignment, surfaces
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.finishing import calibrated, finish
from s3match.graph.scgm import Scgm
from s3match.matches import Found
from s3match.network.model import Network
from s3match.outcomes import conflict, distinctiveness, merge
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
EVIDENCE = 19.8  # the sum of final scores below which a result is dropped, in a graph of 1,024 keypoints
PROMISE, SURFACE_PROMISE = 2.5, 5.5  # from which a hypothesis of the search, or a second surface, goes to the solver
HESITANT = 0.72  # the seeds' mean probability, under which a pair is tried again without context
# Thresholds on a pass's distinctiveness.
REPEATED = 0.6  # under it, the pass may have matched the wrong copy, or a symmetric pattern unturned
TILES = 0.1  # under it, any shift fits as well, and the result is dropped
SHORTLIST = 2  # hypotheses of each round of the search that go to the solver


@dataclass(frozen=True)
class Pipeline:
    network: Network
    scgm: Scgm | None
    settings: Settings

    def match(self, pairs: Sequence[tuple[Features, Features]], solver: str) -> list[Found]:
        """The first pass takes all pairs in one batch. Images with no common view get no matches."""
        count = self.settings.max_keypoints if solver == "nearest" else self.settings.graph_keypoints
        passes = self._run([(a.view, b.view) for a, b in pairs], count, solver)
        return [self._conclude(a, b, first, solver) for (a, b), first in zip(pairs, passes, strict=True)]

    def _conclude(self, a: Features, b: Features, best: Pass, solver: str) -> Found:
        if solver == "nearest":
            return finish(a, b, best, self.settings)
        if self.settings.align and min(len(a), len(b)) >= BELIEVED:
            best = self._search(a, b, self._realign(a, b, best, solver), solver)
            if self.settings.search:
                best = self._explore(a, b, self._disambiguate(best, solver), solver)
        # Chance agreement grows with the graph.
        chance = (min(len(a), len(b), self.settings.graph_keypoints) / alignment.PROBE_KEYPOINTS) ** 0.5
        if best.strength < BELIEVED * max(1, chance) or distinctiveness(best) <= TILES:
            return Found.nothing(best.solver)
        found = finish(a, b, best, self.settings)
        return (
            calibrated(found) if found.scores.sum() >= max(BELIEVED, EVIDENCE * chance) else Found.nothing(best.solver)
        )

    def _run(self, pairs: Sequence[tuple[View, View]], count: int, solver: str) -> list[Pass]:
        return run_pass(self.network, self.scgm, pairs, count, self.settings.attention, solver)

    def _disambiguate(self, found: Pass, solver: str) -> Pass:
        """Many hesitant seeds mean repeated structure. Context may then have aligned the wrong windows."""
        seeds, count = int((found.seeds.confidence > 0).sum()), self.settings.graph_keypoints
        if not self.settings.attention or not SURE * count <= found.strength < HESITANT * seeds:
            return found
        if distinctiveness(found) >= REPEATED:
            return found
        plain = without_context(self.scgm, found, count, solver)
        return plain if plain.strength > max(BELIEVED, found.strength / 2) and conflict(found, plain) else found

    def _realign(self, a: Features, b: Features, found: Pass, solver: str) -> Pass:
        """A second pass, where it is likely to pay."""
        ample = AMPLE * self.settings.graph_keypoints
        if not HINT <= found.strength < ample:
            return found
        if found.strength > ample / 2 and alignment.is_aligned(alignment.typical_map(found)):
            return found
        return merge(*sorted((found, self._aligned(a, b, found, solver)), key=_strength, reverse=True))

    def _explore(self, a: Features, b: Features, best: Pass, solver: str) -> Pass:
        """`best`, with the seeds of a second surface if there is one."""
        if not BELIEVED <= best.strength < RICH * self.settings.graph_keypoints:
            return best
        rest = surfaces.remainder(self.network, a, b, best, self.settings.scales[-1])
        if rest is None or not (turns := alignment.rank(self.network, rest.pairs, SURFACE_PROMISE)):
            return best
        found = self._run([rest.pairs[turns[0]]], surfaces.KEYPOINTS, solver)[0]
        index_a, index_b = (
            pool[index.clamp_max(len(pool) - 1)] for pool, index in zip(rest[1:], found.seeds[:2], strict=True)
        )
        return merge(best, found._replace(seeds=found.seeds._replace(index_a=index_a, index_b=index_b)))

    def _aligned(self, a: Features, b: Features, hint: Pass, solver: str) -> Pass:
        warps = alignment.aligning_warps(a, b, hint)
        view_a, view_b = (
            features.view if warp is None else redescribe(self.network, features, warp, self.settings.scales)
            for features, warp in zip((a, b), warps, strict=True)
        )
        return self._run([(view_a, view_b)], self.settings.graph_keypoints, solver)[0]

    def _search(self, a: Features, b: Features, best: Pass, solver: str) -> Pass:
        @cache
        def probe(features: Features, warp: tuple[float, ...]) -> View:
            return alignment.probe(self.network, features, np.reshape(warp, (2, 2)))

        count = self.settings.graph_keypoints
        for depth, warps in enumerate(alignment.hypotheses(self.settings.search)):
            repeated = best.strength < CERTAIN * count and distinctiveness(best) < REPEATED
            doubtful, thorough = repeated and depth == 0, repeated and self.settings.search > 1
            share = THOROUGH if thorough else FAIR if depth else SURE
            enough = best.strength >= share * max(count, alignment.PROBE_KEYPOINTS)
            fell_back = self.scgm is not None and solver == "auto" and best.solver == "spectral"
            if enough and not fell_back and not (doubtful and alignment.looks_turned(self.network, a, b)):
                break
            pairs = [(probe(a, tuple(warp_a.flat)), probe(b, tuple(warp_b.flat))) for warp_a, warp_b in warps]
            shortlist = alignment.rank(self.network, pairs, PROMISE)[: SHORTLIST * self.settings.search]
            if not shortlist:
                continue
            hints = self._run([pairs[index] for index in shortlist], alignment.PROBE_KEYPOINTS, solver)
            hint = max(hints, key=_strength)
            if hint.strength >= max(HINT, best.strength / 4):
                found = self._aligned(a, b, hint, solver)
                best = max(best, self._realign(a, b, found, solver), key=_strength)
        return best


def _strength(found: Pass) -> float:
    return found.strength
