"""The benchmark's sets, each with the figure that sums it up."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eval import datasets
from eval.datasets import Pair
from eval.metrics import auc
from eval.views import View

SUITE = ("planar", "tourism", "wide", "indoor")
FALSE_ACCEPT_MATCHES = 15


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "s3match"


@dataclass(frozen=True)
class PairSet:
    read: Callable[[Path], list[Pair]]  # from the data folder
    summary: str  # "AUC", "solved" or "accepted"
    threshold: float
    unit: str
    correct_px: float = 3.0  # a match this close to the truth is correct

    def score(self, errors: Sequence[Sequence[float]]) -> float:
        """In percent, from errors (pairs, seeds)."""
        if self.summary == "AUC":
            return auc(errors, self.threshold)
        medians = np.median(errors, axis=1)
        return 100 * float(
            np.mean(medians <= self.threshold if self.summary == "solved" else medians >= self.threshold)
        )

    @property
    def label(self) -> str:
        relation = {"AUC": "AUC@", "solved": "% within ", "accepted": "% with "}[self.summary]
        return f"{relation}{self.threshold:g}{self.unit}"


def _unrelated(data: Path) -> list[Pair]:
    """A planar sequence is one place, and so is a whole pose set: the fountain stands in the castle's yard."""
    places: dict[str, dict[View, None]] = {}
    for name in SUITE:
        for pair in SETS[name].read(data):
            places.setdefault(pair.kind if name == "planar" else name, {}).update({pair.a: None, pair.b: None})
    return datasets.unrelated({place: list(views) for place, views in places.items()})


def _hard(data: Path) -> list[Pair]:
    folder = cache_folder() / "hard"
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no {folder}: build it with `python -m eval.hard SCENES`")
    return datasets.read_pose_pairs(folder)


SETS = {
    "planar": PairSet(lambda data: datasets.read_hpatches(data / "planar"), "AUC", 3, " px"),
    "tourism": PairSet(lambda data: datasets.read_pose_pairs(data / "tourism"), "AUC", 5, "°"),
    "wide": PairSet(lambda data: datasets.read_pose_pairs(data / "wide"), "AUC", 5, "°"),
    "indoor": PairSet(lambda data: datasets.read_pose_pairs(data / "indoor"), "AUC", 20, "°", correct_px=10),
    "extreme": PairSet(lambda data: datasets.read_hpatches(data / "extreme", over_overlap=True), "AUC", 10, " px", 10),
    "rotation": PairSet(lambda data: datasets.turned(data / "planar"), "solved", 3, " px"),
    "scale": PairSet(lambda data: datasets.shrunk(data / "planar"), "solved", 3, " px"),
    "false": PairSet(_unrelated, "accepted", FALSE_ACCEPT_MATCHES, " inliers"),
    "hard": PairSet(_hard, "AUC", 10, "°"),
}


def expand(names: Sequence[str]) -> list[str]:
    """Set names in table order, with `suite` and `all` spelt out."""
    return [name for name in SETS if name in names or "all" in names or ("suite" in names and name in SUITE)]
