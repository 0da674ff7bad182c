"""The whole way from two images' features to their matches: passes, retries, growth and refinement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from s3match import alignment
from s3match.extraction import redescribe
from s3match.features import Features, View
from s3match.finishing import finish
from s3match.graph.scgm import Scgm
from s3match.graph.seeds import Seeds
from s3match.matches import Found
from s3match.network.model import Network
from s3match.pairing import Pass, run_pass
from s3match.settings import Settings

# Thresholds on a pass's strength, the expected number of right seeds.
HINT = 5.0  # enough to align the views and look again
BELIEVED = 14.0  # enough to answer; decided before growth, which would invent matches
SURE = 40.0  # enough not to search
AMPLE = 0.15  # of the keypoints: enough not to align


@dataclass(frozen=True)
class Pipeline:
    network: Network
    scgm: Scgm | None
    settings: Settings

    def match(self, pairs: Sequence[tuple[Features, Features]], solver: str) -> list[Found]:
        """The first pass takes all pairs in one batch. Images with no common view get no matches."""
        passes = self._run([(a.view, b.view) for a, b in pairs], self.settings.max_keypoints, solver)
        results = []
        for (a, b), first in zip(pairs, passes, strict=True):
            found = self._retry(a, b, first, solver) if self.settings.align and solver != "nearest" else first
            believed = found.strength >= BELIEVED or solver == "nearest"
            results.append(finish(a, b, found, self.settings) if believed else Found.nothing(found.solver))
        return results

    def _run(self, pairs: Sequence[tuple[View, View]], count: int, solver: str) -> list[Pass]:
        return run_pass(self.network, self.scgm, pairs, count, self.settings.attention, solver)

    def _retry(self, a: Features, b: Features, best: Pass, solver: str) -> Pass:
        if best.strength >= AMPLE * self.settings.max_keypoints:
            return best
        if best.strength >= HINT and not alignment.is_aligned(alignment.typical_map(best)):
            best = _merge(best, self._aligned(a, b, best, solver))
        for warps in alignment.hypotheses(self.settings.search):
            if best.strength >= SURE:
                break
            hint = self._probe(a, b, warps, solver)
            if hint.strength >= max(HINT, best.strength / 2):
                best = max(best, self._aligned(a, b, hint, solver), key=lambda found: found.strength)
        return best

    def _aligned(self, a: Features, b: Features, hint: Pass, solver: str) -> Pass:
        warps = alignment.aligning_warps(a, b, hint)
        view_a, view_b = (
            features.view if warp is None else redescribe(self.network, features, warp, self.settings.scales)
            for features, warp in zip((a, b), warps, strict=True)
        )
        return self._run([(view_a, view_b)], self.settings.max_keypoints, solver)[0]

    def _probe(self, a: Features, b: Features, warps: Sequence[alignment.Warps], solver: str) -> Pass:
        @cache
        def view(features: Features, warp: tuple[float, ...]) -> View:
            linear = np.reshape(warp, (2, 2)) * alignment.probe_scale(features)
            return redescribe(self.network, features, linear, (1.0,), 2 * alignment.PROBE_KEYPOINTS)

        pairs = [(view(a, tuple(warp_a.flat)), view(b, tuple(warp_b.flat))) for warp_a, warp_b in warps]
        solver = "scgm" if solver == "auto" and self.scgm else solver
        return max(self._run(pairs, alignment.PROBE_KEYPOINTS, solver), key=lambda found: found.strength)


def _merge(first: Pass, second: Pass) -> Pass:
    """The stronger pass, with the seeds of both: each alignment suits some surfaces better."""
    weaker, stronger = sorted((first, second), key=lambda found: found.strength)
    if weaker.strength < BELIEVED:
        return stronger
    from_a, from_b = (
        weaker.seeds.linear.new_tensor((to.to_view @ np.linalg.inv(old.to_view))[:2, :2])
        for old, to in ((stronger.view_a, weaker.view_a), (weaker.view_b, stronger.view_b))
    )
    own, other = stronger.seeds, weaker.seeds._replace(linear=from_b @ weaker.seeds.linear @ from_a)
    free = other.confidence > 0
    for index, other_index in (own.index_a, other.index_a), (own.index_b, other.index_b):
        free &= ~torch.isin(other_index, index[own.confidence > 0])
    other = other._replace(confidence=other.confidence * free)
    return stronger._replace(seeds=Seeds(*(torch.cat(parts, 1) for parts in zip(own, other, strict=True))))
