"""Time a pair, from decoded pixels to matches, with the methods taken in turn. Run it on an idle machine."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from eval import commands, methods, report
from eval.datasets import Pair
from eval.sets import SETS, SUITE

PAIRS_PER_SET = 6
REFERENCES = ("xfeat", "xfeat+lighterglue", "aliked+lightglue")


def sample(data: Path, per_set: int) -> list[Pair]:
    """Evenly spaced pairs of each suite set."""
    sets = [SETS[name].read(data) for name in SUITE]
    return [pairs[i] for pairs in sets for i in np.unique(np.linspace(0, len(pairs) - 1, per_set).round().astype(int))]


def time_in_turn(
    loaded: Mapping[str, methods.Method], pairs: Sequence[Pair], clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Milliseconds for each pair, by method, after one untimed pair.

    Every method returns NumPy arrays, so a GPU has finished when the clock is read.
    """
    times: dict[str, list[float]] = {name: [] for name in loaded}
    for pair in tqdm([pairs[0], *pairs], "timing", leave=False, disable=None):
        a, b = pair.a.pixels(), pair.b.pixels()
        for name, method in loaded.items():
            start = clock()
            method.match_images(a, b)
            times[name].append(1000 * (clock() - start))
    return {name: values[1:] for name, values in times.items()}


def speed_table(times: dict[str, list[float]]) -> str:
    references = [name for name in REFERENCES if name in times]
    header = ["Method", "Mean ms", "Median ms", "Slowest ms", *(f"÷ {name}" for name in references)]
    rows = []
    for name, values in times.items():
        ratios = [f"{np.mean(values) / np.mean(times[reference]):.3f}" for reference in references]
        rows.append([name, np.mean(values), np.median(values), max(values), *ratios])
    return report.table(header, rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__, methods.PEERS + methods.PRESETS)
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder with planar/, tourism/, wide/ and indoor/")
    parser.add_argument("--pairs", type=commands.positive, default=PAIRS_PER_SET, help="pairs from each set")
    parser.add_argument("--accuracy", type=Path, nargs="+", metavar="JSON", help="eval.benchmark's results.json files")
    parser.add_argument("--plot", type=Path, help="where to draw accuracy against time; needs --accuracy")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, to steer on a busy machine")
    options = parser.parse_args(arguments)
    if bool(options.plot) != bool(options.accuracy):
        parser.error("--plot and --accuracy go together")
    if options.plot and not options.plot.parent.is_dir():
        raise FileNotFoundError(f"cannot write {options.plot}: there is no folder {options.plot.parent}")
    scores = {name: score for file in options.accuracy or () for name, score in report.load_suite_scores(file).items()}
    pairs = sample(options.data, options.pairs)
    loaded = {name: methods.load(name, options.device) for name in options.methods}
    times = time_in_turn(loaded, pairs, time.process_time if options.cpu_time else time.perf_counter)
    clock = "processor time" if options.cpu_time else "wall clock"
    print(f"{len(pairs)} pairs, {clock}, {commands.hardware(options.device)}.\n\n{speed_table(times)}")
    if options.plot:
        from eval.plots import accuracy_against_time

        accuracy_against_time(options.plot, {name: float(np.mean(values)) for name, values in times.items()}, scores)


if __name__ == "__main__":
    commands.launch(main)
