"""The public way in: `Matcher`, and `match` for a single pair."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from s3match.devices import fast_dtype, resolve_device
from s3match.extraction import extract, is_kept
from s3match.features import Features
from s3match.images import ImageLike, read_grey
from s3match.matches import Found, Matches
from s3match.pipeline import Pipeline
from s3match.settings import SOLVERS, resolve_settings
from s3match.storage import FilePath
from s3match.weights import load_weights

GPU_BATCH = 16  # pairs; a CPU is fastest with one, which stays in its cache
Input = ImageLike | Features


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
        network, scgm, self.fingerprint = load_weights(weights)
        network = network.freeze(self.device, fast_dtype(self.device))
        self._pipeline = Pipeline(network, scgm and scgm.to(self.device).eval(), self.settings)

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
        return self._match([(self._features(a, mask_a, "image a"), self._features(b, mask_b, "image b"))], solver)[0]

    def match_many(self, pairs: Iterable[tuple[Input, Input]], *, solver: str = "auto") -> list[Matches]:
        """Matches for each pair. An image named by the same path, or given as the same object, is extracted once."""
        self._check_solver(solver)
        # A lazy source may refill one buffer for each frame, so only a list's objects are known to stay the same.
        stable = isinstance(pairs, list | tuple)
        known: dict[str | int | None, Features] = {}

        def features(image: Input, role: str) -> Features:
            key = os.fspath(image) if isinstance(image, str | os.PathLike) else id(image) if stable else None
            if key is None or key not in known:
                known[key] = self._features(image, None, role)
            return known[key]

        extracted = [
            (features(a, f"image a of pair {index}"), features(b, f"image b of pair {index}"))
            for index, (a, b) in enumerate(pairs)
        ]
        size = 1 if self.device.type == "cpu" else GPU_BATCH
        return [
            m for start in range(0, len(extracted), size) for m in self._match(extracted[start : start + size], solver)
        ]

    def _check_solver(self, solver: str) -> None:
        if solver not in SOLVERS:
            raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
        if solver == "scgm" and self._pipeline.scgm is None:
            raise ValueError("these weights hold no SCGM: train one with `s3match train --model scgm`")

    @torch.inference_mode()
    def _features(self, image: Input, mask: ImageLike | None, role: str) -> Features:
        if not isinstance(image, Features):
            return extract(self._pipeline.network, self.fingerprint, read_grey(image, mask, role), self.settings)
        if image.network != self.fingerprint:
            raise ValueError(
                f"the features of {role} come from network {image.network}, not this matcher's {self.fingerprint}: "
                "extract them again, or pass the weights that made them"
            )
        if mask is not None:
            raise ValueError(f"{role} is already extracted: give its mask to `extract`")
        return image

    @torch.inference_mode()
    def _match(self, pairs: list[tuple[Features, Features]], solver: str) -> list[Matches]:
        # Each pair is matched in an order of its own, so that swapping the images only swaps the result.
        swapped = [_rank(b) < _rank(a) for a, b in pairs]
        ordered = [(b, a) if swap else (a, b) for (a, b), swap in zip(pairs, swapped, strict=True)]
        outcomes = self._pipeline.match(ordered, solver)
        return [_result(*pair, found, swap) for pair, found, swap in zip(pairs, outcomes, swapped, strict=True)]


def _rank(features: Features) -> tuple[int, float]:
    return features.size[0] * features.size[1], features.view.points.sum().item()


def _result(a: Features, b: Features, found: Found, swapped: bool) -> Matches:
    indices, points_a, points_b, scores, solver = found
    if swapped:
        indices, points_a, points_b = indices[:, ::-1], points_b, points_a
    order = np.argsort(-scores, kind="stable")
    order = order[(is_kept(a.mask, a.size, points_a) & is_kept(b.mask, b.size, points_b))[order]]
    pixel = max(1.0, *(float(1 / features.view.to_view[0, 0]) for features in (a, b)))
    return Matches(points_a[order], points_b[order], scores[order], indices[order], solver, pixel, (a, b))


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
