"""The `reconstruct` and `export` commands. Heavy imports wait until one runs."""

import argparse
import logging
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import s3match
from s3match.sfm.options import CAMERA_MODELS, CAMERA_MODES, FORMATS, MAPPERS, PAIRINGS, Options

if TYPE_CHECKING:
    from s3match.sfm.pipeline import Result


def add_reconstruct(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    _add_shared(parser)
    parser.add_argument("--mapper", choices=MAPPERS, default=MAPPERS[0], help="(default: %(default)s)")
    parser.add_argument(
        "--undistort", action="store_true", help="also write OUT/undistorted, for OpenMVS and Gaussian splatting"
    )
    parser.set_defaults(run=lambda given: _run(s3match.reconstruct, given, "mapper", "undistort"))
    return parser


def add_export(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    _add_shared(parser)
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="(default: %(default)s)")
    parser.add_argument("--database", type=Path, metavar="FILE", help="an existing COLMAP database to add to")
    parser.set_defaults(run=lambda given: _run(s3match.export, given, "format", "database"))
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of photos, read with its subfolders")
    add("out", type=Path, metavar="OUT", help="a folder for the results and the cache; a run there resumes")
    add("--pairs", default=Options.pairs, help=f"{', '.join(PAIRINGS)}, or a file of pairs (default: %(default)s)")
    add("--neighbours", type=int, metavar="N", help="partners of each image, for retrieval and sequential pairs")
    add("--masks", type=Path, metavar="PATH", help="a folder with NAME.png for each image, or one mask; nonzero keeps")
    add("--intrinsics", type=Path, metavar="FILE", help="lines of `NAME fx fy cx cy`, or one K for all images")
    add("--cameras", choices=CAMERA_MODES, default=Options.cameras, help="which are shared (default: %(default)s)")
    add("--camera-model", choices=CAMERA_MODELS, default=Options.camera_model, help="(default: %(default)s)")
    add("--overwrite", action="store_true", help="replace results in OUT that s3match did not write")
    add("--ray", metavar="ADDRESS", help="extract and match on a Ray cluster, such as auto or HOST:6379")
    add("--quiet", dest="progress", action="store_false", help="show no progress bars")


def _run(function: Callable[..., Result], given: argparse.Namespace, *own: str) -> None:
    logging.basicConfig(format="s3match: %(message)s")
    options: dict[str, Any] = {name: getattr(given, name) for name in (*own, *(f.name for f in fields(Options)))}
    start = time.perf_counter()
    result = function(given.images, given.out, **options)
    print(
        f"{len(result.images)} images and {sum(map(bool, result.pairs.values()))} matched pairs, "
        f"in {time.perf_counter() - start:.1f} s (extracted {result.extracted} images, tried {result.matched} pairs)"
    )
    for index, model in enumerate(result.models):
        print(
            f"model {index}: {model.num_reg_images()} images, {model.num_points3D()} points, "
            f"track length {model.compute_mean_track_length():.1f}, "
            f"reprojection error {model.compute_mean_reprojection_error():.2f} px"
        )
    print("wrote", ", ".join(map(str, result.files)))
