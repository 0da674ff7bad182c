"""The whole way from pairs of features to their matches: a first pass, retries, belief or not, and finishing."""

from collections.abc import Sequence

from s3match.alignment import PROBE_KEYPOINTS
from s3match.batches import nested, revise
from s3match.features import Features
from s3match.finishing import finish
from s3match.matches import Found
from s3match.outcomes import Attempt
from s3match.pairing import BELIEVED, Pairing
from s3match.retries import Retries
from s3match.settings import Settings

EVIDENCE = 19.8  # below which a finished result is dropped, in a graph of 1,024 keypoints
TILES = 0.1  # the distinctiveness under which any shift fits as well, and the result is dropped


class Pipeline:
    """The matching of one call, in any number of batches."""

    def __init__(self, pairing: Pairing, settings: Settings) -> None:
        self.pairing, self.settings, self.retries = pairing, settings, Retries(pairing, settings)

    def match(self, pairs: Sequence[tuple[Features, Features]]) -> list[Found]:
        """Images with no common view get no matches."""
        nearest = self.pairing.solver == "nearest"
        count = self.settings.max_keypoints if nearest else self.settings.graph_keypoints
        passes = self.pairing.run([(a.view, b.view) for a, b in pairs], count)
        attempts = [Attempt(*pair, first) for pair, first in zip(pairs, passes, strict=True)]
        if nearest:
            return [found for found, _ in finish(attempts, self.settings)]
        if self.settings.align:
            attempts = revise(self.retries, attempts, [min(len(a), len(b)) >= BELIEVED for a, b in pairs])
        believed = [[attempt] * self._is_believed(attempt) for attempt in attempts]
        finished = nested(lambda batch: finish(batch, self.settings), believed)
        return [self._conclusion(*outcome) for outcome in zip(attempts, finished, strict=True)]

    def _chance(self, attempt: Attempt) -> float:
        """Chance agreement grows with the graph."""
        return (min(len(attempt.a), len(attempt.b), self.settings.graph_keypoints) / PROBE_KEYPOINTS) ** 0.5

    def _is_believed(self, attempt: Attempt) -> bool:
        best = attempt.best
        return best.strength >= BELIEVED * max(1, self._chance(attempt)) and best.distinctiveness > TILES

    def _conclusion(self, attempt: Attempt, finished: list[tuple[Found, float]]) -> Found:
        least = max(BELIEVED, EVIDENCE * self._chance(attempt))
        return next((found for found, evidence in finished if evidence >= least), Found.nothing(attempt.best.solver))
