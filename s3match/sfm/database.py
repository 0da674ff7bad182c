"""COLMAP's database: writing a scene to a new one, or adding it to the user's."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pycolmap

from s3match.sfm.cameras import ORIGIN, Calibration
from s3match.sfm.jobs import EPIPOLAR_ERROR
from s3match.sfm.photos import Photo, Skipped
from s3match.sfm.tracks import Pair, Scene

GEOMETRY_SAMPLE = 100  # matches; they are verified already, so a few tell the pair's matrices and kind
GEOMETRY_TRIALS = 200
SAME_KEYPOINT = 2.0  # px at the usual size: the median move by refinement over other pairs stays below it

Geometries = dict[Pair, pycolmap.TwoViewGeometry]


@contextmanager
def quiet_colmap() -> Iterator[None]:
    before, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, pycolmap.logging.FATAL
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = before


@contextmanager
def _opened(path: Path) -> Iterator[pycolmap.Database]:
    try:
        with pycolmap.Database.open(path) as database:
            yield database
    except RuntimeError as error:
        raise OSError(f"cannot write the database {path.name}: {error}") from error


def estimate_geometries(scene: Scene, calibration: Calibration) -> Geometries:
    options, geometries = pycolmap.TwoViewGeometryOptions(min_num_inliers=8), {}
    options.ransac.mergedict({"random_seed": 0, "min_num_trials": 10, "max_num_trials": GEOMETRY_TRIALS})
    for (a, b), matches in scene.matches.items():
        options.ransac.max_error = EPIPOLAR_ERROR * max(scene.photos[a].pixel, scene.photos[b].pixel)
        sample = matches[:: max(1, len(matches) // GEOMETRY_SAMPLE)]
        points_a, points_b = scene.keypoints[a][sample[:, 0]] + ORIGIN, scene.keypoints[b][sample[:, 1]] + ORIGIN
        in_order = np.arange(len(sample), dtype=np.uint32)[:, None].repeat(2, 1)
        geometry = pycolmap.estimate_two_view_geometry(
            calibration.cameras[a], points_a, calibration.cameras[b], points_b, in_order, options
        )
        if len(geometry.inlier_matches):
            geometries[a, b] = geometry
    return geometries


def write_database(path: Path, scene: Scene, calibration: Calibration, geometries: Geometries) -> list[Photo]:
    """Add what the database lacks, and change no row that it has. In a new one, photo i gets the image id i + 1.

    Returns the photos left out because the database holds other keypoints for them.
    """
    with _opened(path) as database:
        image_ids: dict[int, int] = {}
        sensors: dict[int, tuple[int, int]] = {}
        for index, (photo, camera) in enumerate(zip(scene.photos, calibration.cameras, strict=True)):
            if image := database.read_image_with_name(photo.name):
                image_id, own = image.image_id, database.read_camera(image.camera_id)
                if (own.width, own.height) != photo.size:
                    raise ValueError(f"the database's {photo.name} is {own.width} x {own.height}, unlike the file")
            else:
                if camera.camera_id not in sensors:
                    sensors[camera.camera_id] = _add_camera(database, camera)
                image_id = _add_image(database, photo.name, *sensors[camera.camera_id])
            keypoints = (scene.keypoints[index] + ORIGIN).astype(np.float32)
            if not database.exists_keypoints(image_id):
                database.write_keypoints(image_id, keypoints)
            elif not _are_same(database.read_keypoints(image_id)[:, :2], keypoints, photo):
                continue
            image_ids[index] = image_id
        for (a, b), geometry in geometries.items():
            if a in image_ids and b in image_ids:
                ids = image_ids[a], image_ids[b]
                if not (database.exists_matches(*ids) or database.exists_two_view_geometry(*ids)):
                    verified = pycolmap.TwoViewGeometry(geometry.todict(recursive=False))
                    verified.inlier_matches = matches = scene.matches[a, b].astype(np.uint32)
                    database.write_matches(*ids, matches)
                    database.write_two_view_geometry(*ids, verified)
    return [photo for index, photo in enumerate(scene.photos) if index not in image_ids]


def check_database(path: Path) -> None:
    """Refuse a file that COLMAP would fail on, or would turn into a database of its own."""
    try:
        with closing(sqlite3.connect(path)) as database:
            if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                database.execute("SELECT name, camera_id FROM images JOIN cameras USING (camera_id) LIMIT 1")
    except sqlite3.DatabaseError as error:
        raise ValueError(f"{path} is not a COLMAP database ({error})") from error


def add_to_database(path: Path, work: Path, scene: Scene, calibration: Calibration, skipped: Skipped) -> None:
    """Add to the database at `path` in one transaction, by way of a copy at `work`."""
    geometries = estimate_geometries(scene, calibration)
    _copy(path, work)
    taken = write_database(work, scene, calibration, geometries)
    if len(scene.photos) - len(taken) < 2:
        raise ValueError(f"{path} already holds other keypoints for these photos: export to a new database")
    _copy(work, path)
    for photo in taken:
        skipped.add(photo.name, "the database already holds other keypoints for it, which stay")


def _copy(source: Path, target: Path) -> None:
    def give_up_if_busy(status: int, _remaining: int, _total: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise sqlite3.OperationalError("another program is writing to it")

    try:
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new, progress=give_up_if_busy)
    except sqlite3.Error as error:
        raise OSError(f"cannot copy the database {source} to {target}: {error}") from error


def _are_same(stored: np.ndarray, keypoints: np.ndarray, photo: Photo) -> bool:
    if stored.shape != keypoints.shape:
        return False
    return not len(stored) or np.median(np.linalg.norm(stored - keypoints, axis=1)) < SAME_KEYPOINT * photo.pixel


def _add_camera(database: pycolmap.Database, camera: pycolmap.Camera) -> tuple[int, int]:
    """The ids of the camera and of the rig that holds it alone."""
    camera_id, rig = database.write_camera(camera), pycolmap.Rig()
    rig.add_ref_sensor(pycolmap.sensor_t(pycolmap.SensorType.CAMERA, camera_id))
    return camera_id, database.write_rig(rig)


def _add_image(database: pycolmap.Database, name: str, camera_id: int, rig_id: int) -> int:
    image, frame = pycolmap.Image(name=name, camera_id=camera_id), pycolmap.Frame(rig_id=rig_id)
    image.image_id = database.write_image(image)
    frame.add_data_id(image.data_id)
    database.write_frame(frame)
    return image.image_id
