"""COLMAP's pipeline, and its SIFT matches under our cameras and mapper, as commands that can be timed cold."""

import sys
from pathlib import Path

import pycolmap


def _sift(images: Path, out: Path) -> Path:
    (out / "sparse").mkdir(parents=True)
    pycolmap.extract_features(out / "database.db", images)
    pycolmap.match_exhaustive(out / "database.db")
    return out / "database.db"


def colmap(images: Path, out: Path) -> None:
    """All defaults: SIFT, exhaustive matching and incremental mapping."""
    pycolmap.incremental_mapping(_sift(images, out), images, out / "sparse")


def sift(images: Path, out: Path) -> None:
    from s3match.sfm.cameras import ORIGIN, calibrate
    from s3match.sfm.mapping import Mapper
    from s3match.sfm.models import write_model
    from s3match.sfm.options import Options
    from s3match.sfm.photos import Skipped, find_photos
    from s3match.sfm.tracks import Scene, join_tracks

    photos = find_photos(images, None, [], Skipped())
    with pycolmap.Database.open(_sift(images, out)) as database:
        by_name = {image.name: image.image_id for image in database.read_all_images()}
        ids = [by_name[photo.name] for photo in photos]
        keypoints = [database.read_keypoints(image_id)[:, :2] - ORIGIN for image_id in ids]
        verified = {
            (a, b): database.read_two_view_geometry(ids[a], ids[b]).inlier_matches
            for b in range(len(ids))
            for a in range(b)
        }
    tracks, kept = join_tracks(list(map(len, keypoints)), verified)
    matches = {pair: indices[kept[pair]] for pair, indices in verified.items() if kept[pair].any()}
    mapper = Mapper(Scene(photos, keypoints, tracks, matches), "incremental", out)
    for index, model in enumerate(mapper.run(calibrate(photos, {}, Options(), guess=True), out / "ours.db")):
        write_model(model, out / "sparse" / str(index))


if __name__ == "__main__":
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    {"colmap": colmap, "sift": sift}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
