"""`reconstruct` and `export`: from a folder of photos to COLMAP's or hloc's files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pycolmap

from s3match.sfm import engines
from s3match.sfm.cameras import Calibration, calibrate
from s3match.sfm.collection import Collection, new_recipe
from s3match.sfm.database import (
    add_to_database,
    check_database,
    estimate_geometries,
    quiet_colmap,
    suit_older_colmap,
    write_database,
)
from s3match.sfm.diagnosis import require_overlap, why_left_out, why_no_model
from s3match.sfm.lists import read_intrinsics, read_pairs
from s3match.sfm.mapping import Mapper
from s3match.sfm.models import paint, write_model, write_ply, write_undistorted
from s3match.sfm.options import FORMATS, MAPPERS, PAIRINGS, Options, check_choice
from s3match.sfm.pairs import match_pairs
from s3match.sfm.photos import Skipped, find_photos, require_two
from s3match.sfm.report import write_report
from s3match.sfm.tracks import Link, Pair, Scene, build_scene
from s3match.sfm.workspace import CACHE, Workspace, open_workspace
from s3match.storage import FilePath

log = logging.getLogger(__name__)
DATABASE, SPARSE, CLOUD, REPORT, UNDISTORTED = "database.db", "sparse", "points.ply", "report.html", "undistorted"


@dataclass(frozen=True)
class Result:
    """Images are named by their paths relative to the folder of photos."""

    files: list[Path]  # that were written
    images: list[str]  # that were used
    pairs: dict[tuple[str, str], int]  # verified matches of each pair that was tried, with its names sorted
    skipped: dict[str, str]  # files that were not used, and why
    extracted: int  # images that were not in the cache
    matched: int  # pairs that were not in the cache
    models: list[pycolmap.Reconstruction]  # largest first
    unregistered: dict[str, str]  # images in no model, and why


class _Matched(NamedTuple):
    workspace: Workspace
    collection: Collection
    links: dict[Pair, Link]
    scene: Scene
    calibration: Calibration
    skipped: Skipped

    def result(self, files: list[Path], models: list[pycolmap.Reconstruction], unregistered: dict[str, str]) -> Result:
        names = [photo.name for photo in self.scene.photos]
        pairs = {(min(names[a], names[b]), max(names[a], names[b])): len(link) for (a, b), link in self.links.items()}
        work = self.collection.extracted, self.collection.matched
        return Result(files, names, pairs, dict(self.skipped), *work, models, unregistered)


def reconstruct(
    images: FilePath, out: FilePath, *, mapper: str = "incremental", undistort: bool = False, **options: Any
) -> Result:
    """Write a COLMAP database, models, a point cloud and a report to `out`. `options` are the fields of `Options`."""
    check_choice("mapper", mapper, MAPPERS)
    chosen, outputs = Options(**options), [DATABASE, SPARSE, CLOUD, REPORT, *[UNDISTORTED] * undistort]
    with _matched(Path(images), Path(out), chosen, outputs, guess=True) as run:
        staging, scene = run.workspace.staging, run.scene
        models = Mapper(scene, mapper, staging, chosen.progress).run(run.calibration, staging / DATABASE)
        if not models:
            raise ValueError(
                f"no model of {images}: {why_no_model(estimate_geometries(scene, run.calibration), scene)}"
            )
        unregistered = why_left_out(scene, run.links, {i - 1 for model in models for i in model.reg_image_ids()})
        for name, reason in unregistered.items():
            log.warning("%s is in no model: %s", name, reason)
        colours = [run.collection.sketch(index)["colours"] for index in range(len(scene.photos))]
        for index, model in enumerate(models):
            paint(model, colours)
            write_model(model, staging / SPARSE / str(index))
        suit_older_colmap(staging / DATABASE)
        write_ply(models[0], staging / CLOUD)
        write_report(staging / REPORT, run.collection, scene, models, unregistered, run.skipped)
        if undistort:
            write_undistorted(models[0], scene.photos, staging / UNDISTORTED, chosen.progress)
        run.workspace.publish(outputs)
        return run.result([Path(out, name) for name in outputs], models, unregistered)


def export(
    images: FilePath, out: FilePath, *, format: str = "colmap", database: FilePath | None = None, **options: Any
) -> Result:
    """Write keypoints and verified matches to `out`, without mapping.

    `database` is an existing COLMAP database to add them to. So is a database of the user's in `out`.
    """
    from s3match.sfm import hloc

    check_choice("format", format, FORMATS)
    chosen, target = Options(**options), Path(database or Path(out, DATABASE))
    if database and (format != "colmap" or not target.is_file()):
        raise ValueError(f"cannot add to {database}: that takes an existing database, and the format colmap")
    if format == "colmap" and target.is_file() and (database or not chosen.overwrite):
        check_database(target)
    outputs = list(hloc.FILES) if format == "hloc" else []
    with _matched(Path(images), Path(out), chosen, outputs, guess=False) as run:
        workspace, scene = run.workspace, run.scene
        if format == "hloc":
            scores = (run.collection.sketch(index)["scores"] for index in range(len(scene.photos)))
            hloc.write_hloc(workspace.staging, scene, scores, run.links)
        elif database or not (chosen.overwrite or workspace.is_free(DATABASE)):
            add_to_database(target, workspace.staging / DATABASE, scene, run.calibration, run.skipped)
            return run.result([target], [], {})
        else:
            outputs = [DATABASE]
            geometries = estimate_geometries(scene, run.calibration)
            write_database(workspace.staging / DATABASE, scene, run.calibration, geometries)
            suit_older_colmap(workspace.staging / DATABASE)
        workspace.publish(outputs)
        return run.result([Path(out, name) for name in outputs], [], {})


@contextmanager
def _matched(images: Path, out: Path, options: Options, outputs: Sequence[str], guess: bool) -> Iterator[_Matched]:
    """Everything before mapping, while holding the output folder. Input is checked before any slow work."""
    skipped, masks = Skipped(), Path(options.masks) if options.masks else None
    own = [out, *(out / name for name in (CACHE, DATABASE, SPARSE, CLOUD, REPORT, UNDISTORTED))]
    if any(images.resolve().is_relative_to((out / name).resolve()) for name in outputs):
        raise ValueError(f"the results in {out} would replace the photos in {images}: choose another output folder")
    photos = find_photos(images, masks, own, skipped)
    names = [*(photo.name for photo in photos), *skipped]
    intrinsics = read_intrinsics(Path(options.intrinsics), names) if options.intrinsics else {}
    named_pairs = [] if options.pairs in PAIRINGS else read_pairs(Path(options.pairs), names)
    recipe = new_recipe(out.absolute() / CACHE, options)
    with quiet_colmap():
        calibration = calibrate(photos, intrinsics, options, guess)
        with open_workspace(out, options.overwrite) as workspace:
            workspace.claim(outputs)
            with engines.ray_cluster(options.ray, recipe.device) if options.ray else engines.threads() as engine:
                collection = Collection(photos, skipped, recipe, engine, options.progress)
                require_two(collection.photos, images, skipped)
                index = {photo.name: number for number, photo in enumerate(collection.photos)}
                listed = [(index[a], index[b]) for a, b in named_pairs if a in index and b in index]
                links = match_pairs(collection, options, listed)
            scene = build_scene(collection.photos, collection.keypoints, links)
            require_overlap(scene, links, images)
            if len(scene.photos) < len(photos):
                calibration = calibrate(scene.photos, intrinsics, options, guess)
            yield _Matched(workspace, collection, links, scene, calibration, skipped)
