"""Batches of views for the network. A GPU outruns one core, so worker processes make its batches ahead."""

import os
from collections.abc import Iterator, Sequence
from itertools import count

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from s3match.training.views import Distortion, random_pair

Batch = Sequence[Tensor]  # views (2P, S, S) uint8, their foregrounds (2P, S, S), and a_to_b (P, 2, 3, 3)
MOST_WORKERS = 12


class Batches(Dataset[Batch]):
    """The batch of each seed: `pairs` pairs of `size` px, or one for each photo if those are fewer."""

    def __init__(self, photos: Sequence[np.ndarray], pairs: int, size: int) -> None:
        self.photos, self.pairs, self.size = photos, min(pairs, len(photos)), size

    def draw(self, rng: np.random.Generator) -> Batch:
        photos, pairs = self.photos, self.pairs
        chosen = np.resize(rng.choice(len(photos), min(2 * pairs, len(photos)), replace=False), (2, pairs))
        views, foreground = (np.empty((2, pairs, self.size, self.size), dtype) for dtype in (np.uint8, bool))
        a_to_b = np.empty((pairs, 2, 3, 3), np.float32)
        for row, (back, front) in enumerate(chosen.T):
            pair = random_pair(rng, photos[back], photos[front], self.size, Distortion())
            views[:, row], foreground[:, row], a_to_b[row] = (pair.views * 255).round(), pair.foreground, pair.a_to_b
        return *(torch.from_numpy(part).flatten(0, 1) for part in (views, foreground)), torch.from_numpy(a_to_b)

    def __getitem__(self, seed: int) -> Batch:
        return self.draw(np.random.default_rng(seed))

    def ahead(self, seed: int) -> Iterator[Batch]:
        """The batches from `seed` on. This machine's training processes share its cores."""
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers, pinned = int(np.clip(cores - 1, 1, MOST_WORKERS)), torch.cuda.is_available()
        return iter(
            DataLoader(self, None, sampler=count(seed), num_workers=workers, pin_memory=pinned, worker_init_fn=_alone)
        )


def _alone(_: int) -> None:
    cv2.setNumThreads(0)
