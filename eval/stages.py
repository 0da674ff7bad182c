"""Each stage's arithmetic, memory traffic and time on a CPU, against the processor's measured limits.

A stage's floor is the longer of the times that its products and its traffic would take at those limits.
"""

import time
import timeit
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import s3match
from eval import commands, report
from eval.methods import PRESETS
from eval.report import Cell
from eval.speed import PAIRS_PER_SET, sample
from s3match.devices import fast_dtype

# An operation belongs to the innermost of these modules that is running.
STAGES = {
    "Resizing and warping": ("warping",),
    "U-Net": ("pyramid",),
    "Keypoints": ("keypoints", "extraction"),
    "Descriptors": ("descriptors",),
    "Attention and selection": ("attention", "pairing"),
    "Candidates": ("construction",),
    "SCGM": ("scgm",),
    "Seeds and growth": ("seeds", "growth", "copies", "surfaces", "retries", "pipeline"),
    "Refinement": ("finishing", "refinement"),
    "Verification": ("verification", "scoring"),
}
STAGE_OF = {module: stage for stage, modules in STAGES.items() for module in modules}
LOOKUPS = ("index", "index_select", "gather", "embedding_bag", "grid_sampler")  # these read only what they return
HEADER = ("Stage", "Operations", "Multiply-adds, millions", "Traffic, MB", "ms", "Floor, ms")


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.totals: dict[str, defaultdict[Any, float]] = {stage: defaultdict(float) for stage in STAGES}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **kwargs or {})
        seconds, name = time.perf_counter() - start, func.overloadpacket.__name__
        files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
        stage = next((STAGE_OF[f.stem] for f in files if "s3match" in f.parts and f.stem in STAGE_OF), "Keypoints")
        inputs, outputs = ([x for x in tree_leaves(part) if isinstance(x, Tensor)] for part in (args, result))
        totals = self.totals[stage]
        totals["seconds"] += seconds
        if not outputs or (func.is_view and outputs[0].untyped_storage() is inputs[0].untyped_storage()):
            return result
        totals["operations"] += 1
        totals["bytes"] += sum(x.nbytes for x in outputs + (outputs if name in LOOKUPS else inputs))
        if name in ("linear", "matmul"):
            totals[inputs[0].dtype] += outputs[0].numel() * inputs[0].shape[-1]
        elif "conv2d" in name:
            totals[inputs[0].dtype] += outputs[0].numel() * inputs[1].shape[1:].numel()
        return result


def _rate(work: int, run: Callable[[], object]) -> float:
    return work / min(timeit.repeat(run, number=1, repeat=8))


def limits() -> dict[Any, float]:
    """Multiply-adds a second by type, and bytes a second in a copy of 8 MB. int8 counts as twice the fastest float."""
    square, block = torch.rand(1024, 1024), torch.rand(2, 2**21)
    squares = square, square.to(fast_dtype(square.device))
    rates: dict[Any, float] = {x.dtype: _rate(1024**3, partial(torch.mm, x, x)) for x in squares}
    rates[torch.uint8] = 2 * max(rates.values())
    return rates | {"bytes": _rate(block.nbytes, partial(block[0].copy_, block[1]))}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--preset", choices=PRESETS, default="balanced", help="the preset to measure")
    parser.add_argument("--pairs", type=commands.positive, default=PAIRS_PER_SET, help="pairs from each set")
    options = parser.parse_args(arguments)
    pairs = [(pair.a.pixels(), pair.b.pixels()) for pair in sample(options.data, options.pairs)]
    matcher, rates = s3match.Matcher(options.preset, "cpu"), limits()
    matcher.match_many(pairs)
    with Meter() as meter:
        for pair in pairs:
            matcher.match(*pair)
    rows: list[list[Cell]] = []
    whole = sum(map(Counter, meter.totals.values()), Counter[Any]())
    for stage, totals in (*meter.totals.items(), ("All", whole)):
        mean = {key: totals[key] / len(pairs) for key in ("operations", "seconds", *rates)}
        types = [key for key in rates if key != "bytes"]
        floor = max(sum(mean[key] / rates[key] for key in types), mean["bytes"] / rates["bytes"])
        counts = mean["operations"], sum(mean[key] for key in types) / 1e6, mean["bytes"] / 1e6
        rows.append([stage, *map(round, counts), 1000 * mean["seconds"], 1000 * floor])
    measured = ", ".join(f"{key} {rate / 1e9:.0f}" for key, rate in rates.items())
    print(f"{commands.hardware('cpu')}. Limits, in billions a second: {measured}.\n\n{report.table(HEADER, rows)}")


if __name__ == "__main__":
    commands.launch(main)
