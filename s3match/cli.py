"""The `s3match` command. Heavy imports wait until a command runs, so that `--help` is instant."""

import argparse
import gc
import logging
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import s3match
from s3match.settings import PRESETS, SOLVERS
from s3match.sfm.command import add_export, add_reconstruct

if TYPE_CHECKING:
    from s3match.matcher import Matcher


def add_matcher_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", default="balanced", help=f"{', '.join(PRESETS)} (default: balanced)")
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: CUDA when present)")
    parser.add_argument("--weights", type=Path, help="a file from `s3match train` (default: the shipped weights)")
    parser.add_argument("--max-keypoints", type=int, metavar="N", help="of each image")
    parser.add_argument("--max-size", type=int, metavar="PX", help="the longer side that the network sees")


def new_matcher(options: argparse.Namespace) -> Matcher:
    sizes = {"max_keypoints": options.max_keypoints, "max_size": options.max_size}
    return s3match.Matcher(options.preset, options.device, options.weights, **sizes)


def _add_match(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image_a", type=Path)
    parser.add_argument("image_b", type=Path)
    parser.add_argument(
        "-o", "--output", "--out", type=Path, metavar="FILE", help="write matches as .csv, .npz or .json"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the matches")
    for side in "ab":
        parser.add_argument(f"--mask-{side}", type=Path, metavar="FILE", help=f"an image; nonzero keeps image_{side}")
    parser.add_argument("--solver", default="auto", help=f"{', '.join(SOLVERS)} (default: auto)")
    add_matcher_options(parser)
    parser.set_defaults(run=_match)


def _match(options: argparse.Namespace) -> None:
    from s3match.matches import check_suffix
    from s3match.storage import check_target

    inputs = options.image_a, options.image_b, options.mask_a, options.mask_b, options.weights
    if options.output:
        check_suffix(options.output)
        check_target(options.output, inputs)
    if options.plot:
        from s3match.plotting import plot_format

        plot_format(options.plot)
        check_target(options.plot, inputs)
    matcher, start = new_matcher(options), time.perf_counter()
    masks = {"mask_a": options.mask_a, "mask_b": options.mask_b}
    matches = matcher.match(options.image_a, options.image_b, solver=options.solver, **masks)
    outcome = f"by {matches.solver}" if len(matches) else "as the images show no common view"
    print(f"{len(matches)} matches, {outcome}, in {time.perf_counter() - start:.2f} s on {matcher.device}")
    if epipolar := matches.fundamental():
        print(f"{epipolar.inliers.sum()} fit one epipolar geometry")
    if options.output:
        matches.save(options.output)
    if options.plot:
        matches.plot(options.plot)


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder of photos, read with its subfolders")
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="for weights, curves and checkpoints; a run there resumes"
    )
    parser.add_argument(
        "--model",
        choices=["photos", "network", "scgm", "landmarks"],
        default="photos",
        help="photos (default) is the network and then its SCGM; landmarks is the head of match_keypoints",
    )
    parser.add_argument("--minutes", type=float, default=60, help="the time budget (default: 60)")
    parser.add_argument("--steps", type=int, help="a budget of steps instead, which makes a run repeat exactly")
    parser.add_argument("--seed", type=int, default=0)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--init", type=Path, metavar="FILE", help="weights to start from (default: the shipped ones)")
    start.add_argument("--scratch", action="store_true", help="start from random weights")
    parser.add_argument("--rate", type=float, help="the network's peak learning rate (default: suits the start)")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="NAME", help="subfolders to leave out")
    parser.add_argument("--no-quality-loss", action="store_true", help="leave out Eq. 3, for the ablation")
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: CUDA when present)")
    parser.add_argument("--backend", choices=["ngm", "bbgm"], default="ngm", help="for landmarks (default: ngm)")
    parser.add_argument(
        "--labels", type=int, default=0, metavar="N", help="for landmarks: fine-tune on N labelled images"
    )
    parser.set_defaults(run=_train)


def _train(options: argparse.Namespace) -> None:
    from s3match.training.command import train

    train(options)


def _import_torch() -> None:
    """Imports make no garbage, and looking for it among torch's objects, then and at exit, costs most of a second."""
    gc.disable()
    import_module("s3match.matcher")
    gc.freeze()
    gc.enable()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="s3match", description="Find corresponding points between photos.")
    parser.add_argument("--version", action="version", version=s3match.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_match(commands.add_parser("match", help="match two photos"))
    add_matcher_options(add_reconstruct(commands.add_parser("reconstruct", help="from photos to a COLMAP model")))
    add_matcher_options(add_export(commands.add_parser("export", help="write matches for COLMAP or hloc")))
    _add_train(commands.add_parser("train", help="train weights on a folder of photos, without labels"))
    options = parser.parse_args(arguments)
    logging.getLogger("tifffile").disabled = True  # it would report a damaged file before we do
    try:
        _import_torch()
        options.run(options)
    except (OSError, ValueError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        sys.exit(f"s3match: error: {' '.join(message.splitlines())}")
    except MemoryError:
        sys.exit("s3match: error: out of memory")
    except KeyboardInterrupt:
        print("s3match: interrupted", file=sys.stderr)
        sys.exit(130)
