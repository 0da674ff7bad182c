"""Time and peak memory of each interface on small and large inputs, each in a fresh process. Needs Linux or macOS."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from eval import commands, report
from eval.methods import PRESETS
from eval.report import Cell

MEGAPIXELS = (0.0192, 0.3072, 2.0, 12.0, 24.0, 100.0)  # the first two are 160 x 120 and 640 x 480
KEYPOINTS = (500, 2000, 5000, 20000)
BATCHES = (1, 10, 100)
USUAL_MEGAPIXELS = 0.3072
KEYPOINT_MEGAPIXELS, KEYPOINT_SIDE = 3.0, 2000  # room for 20,000 keypoints
MAXRSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10
HEADER = ("Case", "Start to exit, s", "Peak MB", "First call, ms", "Next call, ms", "Matches", "Error, px")


class Run(NamedTuple):
    seconds: float
    peak_mb: int
    output: str


def measure(*command: object) -> Run:
    """Runs a command to its end. A child's peak counts its parent's, so this process must stay small."""
    arguments, start = list(map(str, command)), time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise ChildProcessError(f"`{' '.join(arguments)}` ended with status {process.returncode}")
    return Run(time.perf_counter() - start, round(usage.ru_maxrss / MAXRSS_PER_MB), output)


def rows(options: argparse.Namespace, work: Path) -> Iterator[list[Cell]]:
    def files(megapixels: float) -> Path:
        folder = work / str(megapixels)
        if not folder.exists():
            measure(sys.executable, "-m", "eval.workloads", "write", folder, megapixels)
        return folder

    def whole(label: str, *command: object) -> list[Cell]:
        run = measure(*command)
        return [label, f"{run.seconds:.2f}", run.peak_mb, None, None, None, None]

    def matching(label: str, megapixels: float, pairs: int | None = None, **settings: int) -> list[Cell]:
        job = json.dumps({"pairs": pairs, "preset": options.preset, "device": options.device, **settings})
        run = measure(sys.executable, "-m", "eval.workloads", "match", files(megapixels), job)
        found = json.loads(run.output)
        figures = [found["first_ms"], found["next_ms"], found["matches"], f"{found['error_px']:.3f}"]
        return [label.format(size=found["size"]), f"{run.seconds:.2f}", run.peak_mb, *figures]

    program, usual = Path(sysconfig.get_path("scripts")) / "s3match", files(USUAL_MEGAPIXELS)
    flags = ["--preset", options.preset, *(["--device", options.device] if options.device else [])]
    yield whole("`import s3match`", sys.executable, "-c", "import s3match")
    yield whole("`s3match --help`", program, "--help")
    yield whole("`s3match match a.jpg b.jpg`", program, "match", usual / "a.jpg", usual / "b.jpg", *flags)
    for megapixels in options.megapixels:
        yield matching("two files of {size}", megapixels)
    for count in options.keypoints:
        yield matching(f"{count} keypoints, {{size}}", KEYPOINT_MEGAPIXELS, max_keypoints=count, max_size=KEYPOINT_SIDE)
    for count in options.batches:
        yield matching(f"`match_many`, {count} × {{size}}", USUAL_MEGAPIXELS, pairs=count)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="balanced", help="the preset to measure")
    parser.add_argument("--megapixels", type=float, nargs="*", default=MEGAPIXELS, help="image sizes")
    parser.add_argument("--keypoints", type=commands.positive, nargs="*", default=KEYPOINTS, help="keypoint limits")
    parser.add_argument("--batches", type=commands.positive, nargs="*", default=BATCHES, help="pairs for match_many")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as work:
        print(report.table(HEADER, tqdm(rows(options, Path(work)), "cases", leave=False, disable=None)))


if __name__ == "__main__":
    commands.launch(main)
