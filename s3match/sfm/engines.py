"""Where jobs run: on threads of this process, or on a Ray cluster."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

MOST_THREADS = 8  # more only wait for the interpreter's lock
RAY_WINDOW = 2000  # jobs submitted at a time
RAY_RETRIES = 5  # of a job whose worker dies

Engine = Callable[[Callable[..., Any], Sequence[tuple]], Iterator[Any]]  # the results of the calls, in order


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress_bar(title: str, total: int, unit: str, shown: bool) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 5  # s; a log file gets fewer updates
    return tqdm(desc=title, total=total, unit=unit, disable=not (shown and total), mininterval=interval)


def _on_one_thread(job: Callable[..., Any], arguments: tuple) -> Any:
    """Jobs side by side use the cores better than threads inside one, and add up in the same order everywhere."""
    torch.set_num_threads(1)
    return job(*arguments)


@contextmanager
def threads() -> Iterator[Engine]:
    before, pool = torch.get_num_threads(), ThreadPoolExecutor(min(MOST_THREADS, usable_cores()))
    try:
        yield lambda job, calls: pool.map(_on_one_thread, [job] * len(calls), calls)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


@contextmanager
def ray_cluster(address: str, device: str | None) -> Iterator[Engine]:
    """A connection that the caller has already made is used, and left open."""
    if not find_spec("ray"):
        raise ValueError("running on Ray needs the extra: pip install ray (s3match[ray])")
    import ray

    def run(job: Callable[..., Any], calls: Sequence[tuple]) -> Iterator[Any]:
        on_gpu = "GPU" in ray.cluster_resources() if device is None else device.startswith("cuda")
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_retries=RAY_RETRIES, max_calls=0)(_on_one_thread)
        try:
            for start in range(0, len(calls), RAY_WINDOW):
                yield from map(ray.get, [remote.remote(job, call) for call in calls[start : start + RAY_WINDOW]])
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            hint = "; every node needs the images, the weights and the output folder at the same paths"
            raise OSError(f"a job on Ray failed: {cause}{hint * isinstance(cause, FileNotFoundError)}") from error

    connected = ray.is_initialized()
    if not connected:
        ray.init(address, logging_level=logging.ERROR, include_dashboard=False)
    try:
        yield run
    finally:
        if not connected:
            ray.shutdown()
