"""Runs a method over pairs, in this process or in several."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from tqdm import tqdm

from eval import methods
from eval.datasets import Pair
from eval.metrics import Record, measure
from eval.results import Matches
from eval.views import View

SEEDS = 3
KEPT_FEATURES = 512  # images; a MegaDepth-1500 scene has fewer
PAIRS_PER_TASK = 5  # neighbouring pairs share images

Outcome = tuple[Record, Matches]


@dataclass(frozen=True)
class Job:
    method: str
    device: str | None = None
    seeds: int = SEEDS
    cached: bool = True


class Runner:
    """Use as a context manager. Each process loads a method once, and extracts each image once."""

    def __init__(self, jobs: int = 1) -> None:
        self.pool = None
        if jobs > 1:
            threads = max(1, (os.cpu_count() or 1) // jobs)
            self.pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _limit_threads, (threads,))

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        _loaded.cache_clear()
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def run(self, job: Job, title: str, pairs: Sequence[Pair], correct_px: float) -> Iterator[Outcome]:
        work = partial(_evaluate, job, correct_px)
        outcomes = self.pool.map(work, pairs, chunksize=PAIRS_PER_TASK) if self.pool else map(work, pairs)
        yield from tqdm(outcomes, f"{job.method} on {title}", len(pairs), leave=False, disable=None)


def _limit_threads(threads: int) -> None:
    import cv2
    import torch

    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)


@lru_cache(maxsize=1)
def _loaded(job: Job) -> tuple[methods.Method, Callable[[View], Any]]:
    method = methods.load(job.method, job.device, job.cached)
    return method, lru_cache(KEPT_FEATURES)(lambda view: method.extract(view.pixels()))


def _evaluate(job: Job, correct_px: float, pair: Pair) -> Outcome:
    method, extract = _loaded(job)
    a, b = extract(pair.a), extract(pair.b)
    matches = method.match(a, b)
    return measure(pair, matches, (a.keypoints, b.keypoints), job.seeds, correct_px), matches
