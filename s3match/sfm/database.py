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
OTHER_KEYPOINT = 32.0  # px; one such move means another order, as from another processor, and so other indices
_TABLES = ("cameras", "rigs", "frames", "frame_data", "images", "keypoints", "matches", "two_view_geometries")

Geometries = dict[Pair, pycolmap.TwoViewGeometry]


@contextmanager
def quiet_colmap() -> Iterator[None]:
    before, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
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


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path)) as database, database:
            yield database
    except sqlite3.Error as error:
        raise OSError(f"cannot write the database {path}: {error}") from error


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


def write_database(path: Path, scene: Scene, calibration: Calibration, geometries: Geometries) -> None:
    """A new database, in which photo i has the image id i + 1."""
    _add_scene(path, scene, calibration, geometries)


def suit_older_colmap(path: Path) -> None:
    """Let COLMAP 3 open a new database too. Each version makes the table of pose priors in its own form."""
    with _connected(path) as database:
        database.execute("DROP TABLE pose_priors")
        for part in "qw", "qx", "qy", "qz", "tx", "ty", "tz":
            database.execute(f"ALTER TABLE images ADD COLUMN prior_{part} REAL")


def _add_scene(path: Path, scene: Scene, calibration: Calibration, geometries: Geometries) -> list[Photo]:
    """Add what the database lacks, and change no row that it has.

    Returns the photos left out because the database holds other keypoints for them.
    """
    with _opened(path) as database:
        frameless = database.num_images() and not database.num_frames()  # from before COLMAP had rigs and frames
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
        if frameless:
            database.clear_frames()
            database.clear_rigs()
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
    """Refuse any other file before the slow work."""
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT name FROM images, cameras, keypoints, matches, two_view_geometries LIMIT 1")
    except sqlite3.DatabaseError as error:
        raise ValueError(f"{path} is not a COLMAP database ({error})") from error


def add_to_database(path: Path, work: Path, scene: Scene, calibration: Calibration, skipped: Skipped) -> None:
    """Add to the database at `path`, in one transaction.

    pycolmap writes to a copy at `work`, as it would change the tables to a form that an older COLMAP cannot open.
    """
    geometries = estimate_geometries(scene, calibration)
    with _connected(path) as theirs:
        theirs.execute("BEGIN IMMEDIATE")
        with _connected(path) as source, _connected(work) as copy:
            source.backup(copy)
            copy.execute("DROP TABLE IF EXISTS pose_priors")  # pycolmap cannot read every older form
        taken = _add_scene(work, scene, calibration, geometries)
        if len(scene.photos) - len(taken) < 2:
            raise ValueError(f"{path} already holds other keypoints for these photos: export to a new database")
        with _connected(work) as copy:
            for table in _TABLES:
                if columns := [name for name in _columns(theirs, table) if name in _columns(copy, table)]:
                    names, slots = ", ".join(f'"{name}"' for name in columns), ", ".join("?" * len(columns))
                    rows = copy.execute(f"SELECT {names} FROM {table}")
                    theirs.executemany(f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({slots})", rows)
    for photo in taken:
        skipped.add(photo.name, "the database already holds other keypoints for it, which stay")


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [table])]


def _are_same(stored: np.ndarray, keypoints: np.ndarray, photo: Photo) -> bool:
    if stored.shape != keypoints.shape:
        return False
    moves = np.linalg.norm(stored - keypoints, axis=1) / photo.pixel
    return not len(stored) or (np.median(moves) < SAME_KEYPOINT and moves.max() < OTHER_KEYPOINT)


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
