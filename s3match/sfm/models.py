"""Writing models: binary with colours, as PLY, and undistorted with their images."""

import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image

from s3match.decoding import turn_upright
from s3match.images import read_rgb
from s3match.sfm.cameras import camera_of
from s3match.sfm.engines import progress_bar
from s3match.sfm.photos import Photo

JPEG_QUALITY = 95
_UNDOING = {6: 8, 8: 6}  # EXIF orientations; the others undo themselves


def paint(model: pycolmap.Reconstruction, colours: Sequence[np.ndarray]) -> None:
    """Give each point the colour of its first keypoint. `colours` are (N, 3) for each photo."""
    for point in model.points3D.values():
        first = point.track.element(0)
        point.color = colours[first.image_id - 1][first.point2D_idx]


def write_model(model: pycolmap.Reconstruction, folder: Path) -> None:
    folder.mkdir(parents=True)
    model.write_binary(folder)
    # COLMAP does not notice a full disk. Its last two files have these lengths in bytes.
    images = [model.image(image_id) for image_id in model.reg_image_ids()]
    lengths = {
        "images.bin": 8 + sum(73 + len(image.name.encode()) + 24 * image.num_points2D() for image in images),
        "points3D.bin": 8 + 51 * model.num_points3D() + 8 * model.compute_num_observations(),
    }
    for name, length in lengths.items():
        if (folder / name).stat().st_size < length:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder / name)


def point_cloud(model: pycolmap.Reconstruction) -> tuple[np.ndarray, np.ndarray]:
    """Positions (N, 3) and 8-bit colours (N, 3)."""
    points = list(model.points3D.values())
    return np.array([point.xyz for point in points]), np.array([point.color for point in points])


def write_ply(model: pycolmap.Reconstruction, path: Path) -> None:
    """COLMAP's own writer would not notice a full disk."""
    vertices = np.empty(model.num_points3D(), [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    vertices["xyz"], vertices["rgb"] = point_cloud(model)
    fields = [f"float {axis}" for axis in "xyz"] + [f"uchar {colour}" for colour in ("red", "green", "blue")]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property {field}" for field in fields] + ["end_header\n"]
    path.write_bytes("\n".join(header).encode() + vertices.tobytes())


def write_undistorted(model: pycolmap.Reconstruction, photos: Sequence[Photo], folder: Path, progress: bool) -> None:
    """`images/` with a pinhole model in `sparse/`, for OpenMVS, and in `sparse/0/`, for Gaussian splatting.

    Our own decoding gives the pixels, as COLMAP reads fewer formats.
    """
    options, pinhole = pycolmap.UndistortCameraOptions(), pycolmap.Reconstruction(model)
    for camera_id, camera in model.cameras.items():
        pinhole.cameras[camera_id] = pycolmap.undistort_camera(options, camera)
        pinhole.cameras[camera_id].camera_id = camera_id
    with progress_bar("Undistorting", model.num_reg_images(), "image", progress) as bar:
        for image_id in model.reg_image_ids():
            photo, camera, image = photos[image_id - 1], camera_of(model, image_id), pinhole.image(image_id)
            pixels = turn_upright(read_rgb(photo.path), _UNDOING.get(photo.orientation, photo.orientation))
            bitmap, _ = pycolmap.undistort_image(options, pycolmap.Bitmap.from_array(pixels.copy()), camera)
            path = folder / "images" / photo.name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(bitmap.to_array()).save(path, quality=JPEG_QUALITY)
            _move_points(image.points2D, camera, camera_of(pinhole, image_id))
            bar.update()
    pinhole.update_point_3d_errors()
    write_model(pinhole, folder / "sparse" / "0")
    shutil.copytree(folder / "sparse" / "0", folder / "sparse", dirs_exist_ok=True)


def _move_points(points: Iterable[pycolmap.Point2D], old: pycolmap.Camera, new: pycolmap.Camera) -> None:
    rays = np.asarray(old.cam_from_img(np.array([point.xy for point in points])))
    moved = np.asarray(new.img_from_cam(np.column_stack([rays, np.ones(len(rays))])))
    for point, position in zip(points, moved, strict=True):
        point.xy = position
