"""`match_many` at several batch sizes: pairs a second, tensor operations, and waits for the device.

The pairs are 640 x 480, and no image occurs twice.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import s3match
from eval import commands, report
from eval.methods import PRESETS
from eval.report import Cell
from eval.speed import sample
from eval.views import resize

SIZE = 640, 480  # px
READS = ("item", "tolist", "numpy", "cpu", "nonzero", "bincount", "__bool__", "__int__", "__float__")
HEADER = ("Batch", "Pairs a second", "Operations a pair", "Waits a pair")


class Tally(TorchFunctionMode):
    """Counts the calls that compute a tensor, and those that need one's values, for which a GPU must finish first."""

    operations = waits = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor) and not x.is_mkldnn]
        masked = name == "__getitem__" and any(x.dtype == torch.bool for x in inputs[1:])
        self.waits += name in READS or masked
        if outputs := [x for x in tree_leaves(result) if isinstance(x, Tensor)]:
            in_place = name.endswith("_") and not name.endswith("__")
            self.operations += in_place or all(x.untyped_storage() is not outputs[0].untyped_storage() for x in inputs)
        return result


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--preset", choices=PRESETS, default="fast", help="the preset to measure")
    parser.add_argument("--pairs", type=commands.positive, default=16, help="pairs from each set")
    parser.add_argument("--sizes", type=commands.positive, nargs="+", default=[1, 8, 64], help="pairs in a batch")
    options = parser.parse_args(arguments)
    rng, matcher = np.random.default_rng(0), s3match.Matcher(options.preset, options.device)
    pairs = []
    for pair in sample(options.data, options.pairs):
        a, b = (resize(view.pixels(), SIZE).copy() for view in (pair.a, pair.b))
        a[0, :4], b[0, :4] = rng.integers(256, size=(2, 4, 3))  # or a recurring image would be extracted once
        pairs.append((a, b))
    rows: list[list[Cell]] = []
    for size in options.sizes:
        with Tally() as tally:  # also warms up
            matcher.match_many(pairs, batch_size=size)
        start = time.perf_counter()
        matcher.match_many(pairs, batch_size=size)
        rate = len(pairs) / (time.perf_counter() - start)
        rows.append([size, rate, round(tally.operations / len(pairs)), tally.waits / len(pairs)])
    print(f"{len(pairs)} pairs, {commands.hardware(options.device)}.\n\n{report.table(HEADER, rows)}")


if __name__ == "__main__":
    commands.launch(main)
