"""The public way in: `Matcher`, and `match` for a single pair."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from s3match.batches import in_groups, revise
from s3match.devices import fast_dtype, inference, resolve_device, upload
from s3match.extraction import Prepared, extract, is_kept, prepare
from s3match.features import Features
from s3match.images import Grey, ImageLike, read_grey
from s3match.matches import Found, Matches
from s3match.pairing import Pairing, attend
from s3match.pipeline import Pipeline
from s3match.recent import Input, Recent, backdrop_of
from s3match.settings import SOLVERS, resolve_settings
from s3match.storage import FilePath
from s3match.weights import load_weights

GPU_PAIRS, GPU_PIXELS = 64, 10**7  # the most pairs in a default batch, and the most px of their first images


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
        self._network = network.freeze(self.device, fast_dtype(self.device), self.settings.int8)
        self._scgm = scgm and scgm.to(self.device).eval()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process loads the weights again, as packed integer kernels cannot be pickled."""
        *arguments, overrides = self._arguments
        return partial(type(self), **overrides), tuple(arguments)

    def extract(self, image: ImageLike, mask: ImageLike | None = None) -> Features:
        """Everything that matching needs of one image. `mask` has the upright image's size, and nonzero keeps."""
        return self._extract([self._read(image, mask, "the image")])[0]

    def match(
        self,
        a: Input,
        b: Input,
        *,
        mask_a: ImageLike | None = None,
        mask_b: ImageLike | None = None,
        solver: str = "auto",
    ) -> Matches:
        pipeline = self._pipeline(solver)
        one, other = self._extract([self._read(a, mask_a, "image a"), self._read(b, mask_b, "image b")])
        matches = self._match(pipeline, [(one, other)])[0]
        return replace(matches, backdrops=(backdrop_of(one), backdrop_of(other)), inputs=_files(a, b, mask_a, mask_b))

    def match_many(
        self, pairs: Iterable[tuple[Input, Input]], *, solver: str = "auto", batch_size: int | None = None
    ) -> list[Matches]:
        """Matches for each pair. `pairs` may be lazy, and a recently used image is not extracted again.

        `batch_size` pairs are worked on together: by default one on a CPU, and up to 64 on a GPU.
        """
        pipeline, count = self._pipeline(solver), self._batch_size(batch_size)
        if isinstance(pairs, Sequence):  # a misspelt name should not end an hour's work
            for path in _files(*chain.from_iterable(_checked(pairs))):
                path.stat()
        recent = Recent(lambda image, role: self._read(image, None, role), partial(self._extract, together=count > 1))
        keyed = (
            (recent.add(a, f"image a of pair {index}"), recent.add(b, f"image b of pair {index}"), _files(a, b))
            for index, (a, b) in enumerate(_checked(pairs))
        )
        results = []
        while batch := list(islice(keyed, count)):
            sides = recent.take([(key_a, key_b) for key_a, key_b, _ in batch])
            found = self._match(pipeline, [(a.features, b.features) for a, b in sides])
            for matches, (a, b), (*_, files) in zip(found, sides, batch, strict=True):
                results.append(replace(matches, backdrops=(a.backdrop, b.backdrop), inputs=files))
        return results

    def attended_scores(self, a: Input, b: Input) -> tuple[np.ndarray, np.ndarray]:
        """The score (N,) of each image's keypoints in this pair. It is low outside the common view."""
        one, other = self._extract([self._read(a, None, "image a"), self._read(b, None, "image b")])
        with inference(self.device):
            nodes = attend(self._network, [(one.view, other.view)], True)
            scores_a, scores_b = (side.scores[side.valid].sigmoid().numpy(force=True) for side in nodes)
        return scores_a, scores_b

    def _pipeline(self, solver: str) -> Pipeline:
        if solver not in SOLVERS:
            raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
        if solver == "scgm" and self._scgm is None:
            raise ValueError("these weights hold no SCGM: train one with `s3match train --model scgm`")
        return Pipeline(Pairing(self._network, self._scgm, solver, self.settings.attention), self.settings)

    def _batch_size(self, given: int | None) -> int:
        if given is None:
            side = self.settings.max_size * max(self.settings.scales)
            return 1 if self.device.type == "cpu" else int(np.clip(GPU_PIXELS / side**2, 1, GPU_PAIRS))
        if not isinstance(given, Integral) or given < 1:
            raise ValueError(f"batch_size must be a positive whole number, not {given!r}")
        return int(given)

    def _read(self, image: Input | Grey, mask: ImageLike | None, role: str) -> Features | Prepared:
        if not isinstance(image, Features):
            return prepare(image if isinstance(image, Grey) else read_grey(image, mask, role), self.settings.max_size)
        if image.network != self.fingerprint:
            raise ValueError(
                f"the features of {role} come from network {image.network}, not this matcher's {self.fingerprint}: "
                "extract them again, or pass the weights that made them"
            )
        if mask is not None:
            raise ValueError(f"{role} is already extracted: give its mask to `extract`")
        return image

    def _extract(self, images: Sequence[Features | Prepared], together: bool = False) -> list[Features]:
        """With `together`, images of one size share a batch."""

        def run(new: list[Any]) -> list[Features]:
            keys = [image.grey.shape for image in new] if together else range(len(new))
            return in_groups(lambda batch: extract(self._network, self.fingerprint, batch, self.settings), new, keys)

        with inference(self.device):
            return revise(run, cast(list[Any], images), [isinstance(image, Prepared) for image in images])

    def _match(self, pipeline: Pipeline, pairs: list[tuple[Features, Features]]) -> list[Matches]:
        with inference(self.device):
            # Each pair is matched in an order of its own, so that swapping the images only swaps the result.
            images = list(chain.from_iterable(pairs))
            sums = torch.stack([upload(image.view.points.sum(), self.device) for image in images]).tolist()
            ranks = [(image.size[0] * image.size[1], total) for image, total in zip(images, sums, strict=True)]
            swapped = [b < a for a, b in zip(ranks[::2], ranks[1::2], strict=True)]
            outcomes = pipeline.match([(b, a) if swap else (a, b) for (a, b), swap in zip(pairs, swapped, strict=True)])
        return [_result(*pair, found, swap) for pair, found, swap in zip(pairs, outcomes, swapped, strict=True)]


def _checked(pairs: Iterable[Any]) -> Iterator[tuple[Input, Input]]:
    for index, pair in enumerate(pairs):
        if isinstance(pair, str | Features) or not isinstance(pair, Sized) or len(pair) != 2:
            raise ValueError(f"item {index} of the pairs must be two images, as in [(a, b), (a, c)]")
        yield cast(tuple[Input, Input], pair)


def _files(*images: Input | None) -> tuple[Path, ...]:
    return tuple(Path(image).absolute() for image in images if isinstance(image, str | os.PathLike))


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
