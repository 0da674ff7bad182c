"""`s3match reconstruct` beside COLMAP's pipeline. Each runs cold, in a process of its own, with start-up included.

Other arguments go to `s3match reconstruct`.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pycolmap

from eval import commands, report
from eval.report import Cell
from eval.scaling import measure
from eval.sfm_metrics import pose_auc, read_poses

SCENES = ("wide/fountain-P11", "wide/castle-P19", "tourism/reichstag")
METHODS = {"colmap": "COLMAP", "sift": "SIFT, our cameras and mapper", "s3match": "s3match"}
HEADER = ("Scene", "Method", "Registered", "AUC@5°", "Points", "Track length", "Error, px", "Seconds")
FEWEST_IMAGES = 3


def run(method: str, scene: Path, images: Sequence[Path], extra: Sequence[str]) -> tuple[int, list[Cell]]:
    """The images in the largest model, and the cells from "Registered" on. A scene may have `<scene>.poses.txt`."""
    with tempfile.TemporaryDirectory() as work:
        folder, out = Path(work, "images"), Path(work, "out")
        folder.mkdir()
        for image in images:
            shutil.copyfile(image, folder / image.name)
        ours = ["s3match", "reconstruct", folder, out, "--quiet", *extra]
        try:
            command = ours if method == "s3match" else ["eval.sfm_peers", method, folder, out]
            seconds = measure(sys.executable, "-m", *command).seconds
        except ChildProcessError:
            seconds = None
        models = [pycolmap.Reconstruction(path) for path in out.glob("sparse/*")]
    model = max(models, key=lambda found: found.num_reg_images(), default=pycolmap.Reconstruction())
    accuracy, truth = None, scene.with_name(f"{scene.name}.poses.txt")
    if truth.exists():
        poses = read_poses(truth)
        accuracy = pose_auc(model, {image.name: poses[image.name] for image in images})
    count, error = model.num_reg_images(), f"{model.compute_mean_reprojection_error():.2f}"
    return count, [
        *(f"{count}/{len(images)}", accuracy, model.num_points3D()),
        *(model.compute_mean_track_length(), error, seconds),
    ]


def rows(scene: Path, methods: Sequence[str], thin: bool, extra: Sequence[str]) -> Iterator[list[Cell]]:
    """With `thin`, every second image, every third, and so on, until COLMAP leaves one out."""
    images = sorted(scene.glob("*.jpg"))
    if not images:
        raise FileNotFoundError(f"there are no JPEGs in {scene}")
    for step in range(2, (len(images) - 1) // (FEWEST_IMAGES - 1) + 1) if thin else [1]:
        name, failed = scene.name + f", 1 in {step}" * thin, False
        for method in methods:
            registered, cells = run(method, scene, images[::step], extra)
            failed |= method == "colmap" and registered < len(images[::step])
            yield [name, METHODS[method], *cells]
        if failed:
            return


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--scenes", nargs="+", default=SCENES, help="folders under DATA (default: %(default)s)")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--thin", action="store_true", help="drop more and more images, until COLMAP fails")
    options, extra = parser.parse_known_args(arguments)
    table = [row for name in options.scenes for row in rows(options.data / name, options.methods, options.thin, extra)]
    print(report.table(HEADER, table))


if __name__ == "__main__":
    commands.launch(main)
