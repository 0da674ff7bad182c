"""A folder's photos with their cached results. It runs a job only when the cache lacks its result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import s3match
from s3match.features import Features
from s3match.settings import resolve_settings
from s3match.sfm import jobs, retrieval
from s3match.sfm.engines import Engine, progress_bar
from s3match.sfm.options import Options
from s3match.sfm.photos import Photo, Skipped, file_digest
from s3match.sfm.tracks import Link, Pair
from s3match.weights import SHIPPED

VOCABULARY_PHOTOS = 48


def new_recipe(cache: Path, options: Options) -> jobs.Recipe:
    settings = resolve_settings(options.preset, max_keypoints=options.max_keypoints, max_size=options.max_size)
    weights = Path(options.weights).absolute() if options.weights else None
    folder = cache / jobs.digest(s3match.__version__, jobs.FORMAT, settings, file_digest(weights or SHIPPED))
    device = options.device and str(options.device)
    return jobs.Recipe(folder, options.preset, device, weights, options.max_keypoints, options.max_size)


class Collection:
    """Making one extracts the photos, and moves those that cannot be decoded to `skipped`."""

    def __init__(self, photos: list[Photo], skipped: Skipped, recipe: jobs.Recipe, engine: Engine, progress: bool):
        self._recipe, self._engine, self._progress = recipe, engine, progress
        for kind in "features", "sketch", "link", "retrieval":
            (recipe.folder / kind).mkdir(parents=True, exist_ok=True)
        new = [photo for photo in photos if not self._is_extracted(photo)]
        failures = self._run("Extracting", "image", jobs.extract, [(photo,) for photo in new])
        for photo, failure in zip(new, failures, strict=True):
            if failure:
                skipped.add(photo.name, failure)
        self.photos = [photo for photo in photos if photo.name not in skipped]
        self.extracted, self.matched = len(new), 0  # the work that the cache did not save
        self.keypoints = [photo.to_frame(self.sketch(index)["keypoints"]) for index, photo in enumerate(self.photos)]
        # Matches index keypoints, so they are stored under these too: another device may have found others.
        self._keys = [jobs.digest(p.digest, k.tobytes()) for p, k in zip(self.photos, self.keypoints, strict=True)]

    def sketch(self, index: int) -> dict[str, np.ndarray]:
        """The arrays that `jobs.extract` stores."""
        return self._recipe.load("sketch", jobs.photo_key(self.photos[index]))[0]

    def ordered(self, pairs: Iterable[Pair]) -> list[Pair]:
        """Each pair once, turned by content, so that renaming and adding files changes no result."""
        keys = self._keys
        return sorted({(a, b) if keys[a] < keys[b] else (b, a) for a, b in pairs if a != b})

    def match(self, pairs: Iterable[Pair], retry: bool = False) -> dict[Pair, Link]:
        keys = {(a, b): jobs.digest(self._keys[a], self._keys[b], retry) for a, b in self.ordered(pairs)}
        calls = [
            (key, self.photos[a], self.photos[b], retry) for (a, b), key in keys.items() if not self._read("link", key)
        ]
        self.matched += len(list(self._run("Retrying" if retry else "Matching", "pair", jobs.match, calls)))
        stored = {pair: self._recipe.load("link", key) for pair, key in keys.items()}
        return {pair: Link(**arrays, found=about["found"]) for pair, (arrays, about) in stored.items()}

    def screen(self, pairs: Iterable[Pair]) -> dict[Pair, float]:
        """Each pair's `retrieval.overlap_score`."""
        keys = {(a, b): int(jobs.digest(self._keys[a], self._keys[b])[:15], 16) for a, b in self.ordered(pairs)}
        table = self._read("retrieval", "scores")
        scores = dict(zip(table["keys"].tolist(), table["scores"].tolist(), strict=True)) if table else {}
        missing = defaultdict(list)
        for (a, b), key in keys.items():
            if key not in scores:
                missing[a].append(b)
        calls = [(self.photos[a], [self.photos[b] for b in others]) for a, others in missing.items()]
        for (a, others), found in zip(missing.items(), self._run("Ranking", "image", jobs.screen, calls), strict=True):
            scores.update(zip((keys[a, b] for b in others), found, strict=True))
        if missing:
            arrays = {"keys": np.array(list(scores), np.int64), "scores": np.array(list(scores.values()))}
            self._recipe.save("retrieval", "scores", arrays)
        return {pair: scores[key] for pair, key in keys.items()}

    def global_descriptors(self) -> np.ndarray:
        """A vector for each photo. The first run's vocabulary is kept, so that new photos move no old ones."""
        count = len(self.photos)
        if not (vocabulary := self._read("retrieval", "words")):
            spread = np.linspace(0, count - 1, VOCABULARY_PHOTOS).astype(int)
            sample = np.concatenate([self.sketch(index)["descriptors"] for index in spread])
            if not len(sample):
                return np.zeros((count, 1), np.float32)
            vocabulary = {"words": retrieval.learn_words(sample)}
            self._recipe.save("retrieval", "words", vocabulary)
        return np.stack([retrieval.vlad(self.sketch(i)["descriptors"], vocabulary["words"]) for i in range(count)])

    def _read(self, kind: str, key: str) -> dict[str, np.ndarray] | None:
        """None for a result that is missing, or that a power cut damaged."""
        try:
            return self._recipe.load(kind, key)[0]
        except FileNotFoundError, ValueError:
            return None

    def _is_extracted(self, photo: Photo) -> bool:
        try:
            Features.load(self._recipe.file("features", jobs.photo_key(photo)))
        except FileNotFoundError, ValueError:
            return False
        return self._read("sketch", jobs.photo_key(photo)) is not None

    def _run(self, title: str, unit: str, job: Callable[..., Any], calls: Sequence[tuple]) -> Iterator[Any]:
        with progress_bar(title, len(calls), unit, self._progress) as bar:
            for result in self._engine(job, [(self._recipe, *call) for call in calls]):
                bar.update()
                yield result
