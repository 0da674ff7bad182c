"""The public way in: `Matcher`, and `match` for a single pair."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from s3match.devices import fast_dtype, inference, resolve_device
from s3match.extraction import extract, is_kept
from s3match.features import Features
from s3match.images import Grey, ImageLike, read_grey
from s3match.matches import Found, Matches
from s3match.pairing import attend
from s3match.pipeline import Pipeline
from s3match.plotting import Backdrop
from s3match.settings import SOLVERS, resolve_settings
from s3match.storage import FilePath
from s3match.weights import load_weights

GPU_BATCH = 16  # pairs; a CPU is fastest with one, which stays in its cache
RECENT_BYTES = 2**29  # of features that `match_many` keeps for later pairs
Input = ImageLike | Features


class _Side(NamedTuple):
    """One image of a pair in `match_many`."""

    features: Features
    backdrop: Backdrop
    files: tuple[Path, ...]


class Matcher:
    """Loaded weights and settings. `overrides` replace fields of the preset's `Settings`, such as `max_keypoints`.

    A matcher holds no state between calls, so threads may share one.
    """

    def __init__(
        self,
        preset: str = "balanced",
        device: str | torch.device | None = None,
        weights: FilePath | None = None,
        **overrides: Any,
    ) -> None:
        self.settings = resolve_settings(preset, **overrides)
        self.device = resolve_device(device)
        self._arguments = preset, self.device, weights and Path(weights).absolute(), overrides
        network, scgm, self.fingerprint = load_weights(weights)
        network = network.freeze(self.device, fast_dtype(self.device), self.settings.int8)
        self._pipeline = Pipeline(network, scgm and scgm.to(self.device).eval(), self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process loads the weights again, as packed integer kernels cannot be pickled."""
        *arguments, overrides = self._arguments
        return partial(type(self), **overrides), tuple(arguments)

    def extract(self, image: ImageLike, mask: ImageLike | None = None) -> Features:
        """Everything that matching needs of one image. `mask` has the upright image's size, and nonzero keeps."""
        return self._features(image, mask, "the image")

    def match(
        self,
        a: Input,
        b: Input,
        *,
        mask_a: ImageLike | None = None,
        mask_b: ImageLike | None = None,
        solver: str = "auto",
    ) -> Matches:
        self._check_solver(solver)
        pair = self._features(a, mask_a, "image a"), self._features(b, mask_b, "image b")
        backdrops = _backdrop(pair[0]), _backdrop(pair[1])
        return replace(self._match([pair], solver)[0], backdrops=backdrops, inputs=_files(a, b, mask_a, mask_b))

    def match_many(self, pairs: Iterable[tuple[Input, Input]], *, solver: str = "auto") -> list[Matches]:
        """Matches for each pair. `pairs` may be lazy, and a recently used image is not extracted again."""
        self._check_solver(solver)
        if isinstance(pairs, Sequence):  # a misspelt name should not end an hour's work
            for path in _files(*chain.from_iterable(_checked(pairs))):
                path.stat()
        recent: dict[Hashable, _Side] = {}
        sides = (
            (self._side(a, f"image a of pair {index}", recent), self._side(b, f"image b of pair {index}", recent))
            for index, (a, b) in enumerate(_checked(pairs))
        )
        results = []
        while batch := list(islice(sides, 1 if self.device.type == "cpu" else GPU_BATCH)):
            found = self._match([(a.features, b.features) for a, b in batch], solver)
            for matches, (a, b) in zip(found, batch, strict=True):
                results.append(replace(matches, backdrops=(a.backdrop, b.backdrop), inputs=a.files + b.files))
        return results

    def attended_scores(self, a: Input, b: Input) -> tuple[np.ndarray, np.ndarray]:
        """The score (N,) of each image's keypoints in this pair. It is low outside the common view."""
        pair = self._features(a, None, "image a"), self._features(b, None, "image b")
        with inference(self.device):
            nodes = attend(self._pipeline.network, [(pair[0].view, pair[1].view)], True)
            scores_a, scores_b = (side.scores[side.valid].sigmoid().numpy(force=True) for side in nodes)
        return scores_a, scores_b

    def _side(self, image: Input, role: str, recent: dict[Hashable, _Side]) -> _Side:
        """`recent` is in order of use. Its keys follow content, as a source of frames may refill one buffer or file."""
        source: Input | Grey = image
        if isinstance(image, Features):
            key: Hashable = image
        elif isinstance(image, str | os.PathLike):
            status = Path(image).stat()
            key = Path(image).absolute(), status.st_mtime_ns, status.st_size
        else:
            source = read_grey(image, None, role)
            key = source.pixels.shape, *(hashlib.sha256(part.data).digest() for part in source if part is not None)
        if (side := recent.pop(key, None)) is None:
            features = self._features(source, None, role)
            side = _Side(features, _backdrop(features).compressed(), _files(image))
            while sum(old.features.nbytes for old in recent.values()) > RECENT_BYTES:
                del recent[next(iter(recent))]
        recent[key] = side
        return side

    def _check_solver(self, solver: str) -> None:
        if solver not in SOLVERS:
            raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
        if solver == "scgm" and self._pipeline.scgm is None:
            raise ValueError("these weights hold no SCGM: train one with `s3match train --model scgm`")

    def _features(self, image: Input | Grey, mask: ImageLike | None, role: str) -> Features:
        if not isinstance(image, Features):
            grey = image if isinstance(image, Grey) else read_grey(image, mask, role)
            with inference(self.device):
                return extract(self._pipeline.network, self.fingerprint, grey, self.settings)
        if image.network != self.fingerprint:
            raise ValueError(
                f"the features of {role} come from network {image.network}, not this matcher's {self.fingerprint}: "
                "extract them again, or pass the weights that made them"
            )
        if mask is not None:
            raise ValueError(f"{role} is already extracted: give its mask to `extract`")
        return image

    def _match(self, pairs: list[tuple[Features, Features]], solver: str) -> list[Matches]:
        # Each pair is matched in an order of its own, so that swapping the images only swaps the result.
        swapped = [_rank(b) < _rank(a) for a, b in pairs]
        ordered = [(b, a) if swap else (a, b) for (a, b), swap in zip(pairs, swapped, strict=True)]
        with inference(self.device):
            outcomes = self._pipeline.match(ordered, solver)
        return [_result(*pair, found, swap) for pair, found, swap in zip(pairs, outcomes, swapped, strict=True)]


def _checked(pairs: Iterable[Any]) -> Iterator[tuple[Input, Input]]:
    for index, pair in enumerate(pairs):
        if isinstance(pair, str | Features) or not isinstance(pair, Sized) or len(pair) != 2:
            raise ValueError(f"item {index} of the pairs must be two images, as in [(a, b), (a, c)]")
        yield cast(tuple[Input, Input], pair)


def _files(*images: Input | None) -> tuple[Path, ...]:
    return tuple(Path(image).absolute() for image in images if isinstance(image, str | os.PathLike))


def _backdrop(features: Features) -> Backdrop:
    return Backdrop(features.size, features.grey.numpy(force=True))


def _rank(features: Features) -> tuple[int, float]:
    return features.size[0] * features.size[1], features.view.points.sum().item()


def _result(a: Features, b: Features, found: Found, swapped: bool) -> Matches:
    indices, points_a, points_b, scores, solver = found
    if swapped:
        indices, points_a, points_b = indices[:, ::-1], points_b, points_a
    order = np.argsort(-scores, kind="stable")
    order = order[(is_kept(a.mask, a.size, points_a) & is_kept(b.mask, b.size, points_b))[order]]
    pixel = max(1.0, *(float(1 / features.view.to_view[0, 0]) for features in (a, b)))
    return Matches(points_a[order], points_b[order], scores[order], indices[order], solver, pixel)


@lru_cache(maxsize=4)
def _shared_matcher(preset: str, device: str | torch.device | None) -> Matcher:
    return Matcher(preset, device)


def match(
    img_a: Input,
    img_b: Input,
    *,
    preset: str = "balanced",
    mask_a: ImageLike | None = None,
    mask_b: ImageLike | None = None,
    solver: str = "auto",
    device: str | torch.device | None = None,
) -> Matches:
    """Corresponding points of two photos; none if they show no common view. The weights load once."""
    return _shared_matcher(preset, device).match(img_a, img_b, mask_a=mask_a, mask_b=mask_b, solver=solver)
