"""Photos with poses: reconstructed by COLMAP's SIFT pipeline, or read from a scan with depth."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from eval.views import inside, read_rgb, size_of, transform

DEPTH_STEP_PX = 12
DEPTH_TOLERANCE = 0.1  # of the depth


@dataclass(frozen=True)
class Photo:
    name: str
    image: np.ndarray  # RGB, free of lens distortion
    K: np.ndarray
    world_to_camera: np.ndarray  # 4 x 4
    points: np.ndarray  # (N, 3) world points that it sees
    depth: np.ndarray | None = None

    @property
    def centre(self) -> np.ndarray:
        return np.linalg.inv(self.world_to_camera)[:3, 3]

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pixels (N, 2) of world points, and which of them are in view. Only depth can tell that one is hidden."""
        local = points @ self.world_to_camera[:3, :3].T + self.world_to_camera[:3, 3]
        pixels = transform(self.K, local[:, :2] / local[:, 2:])
        seen = (local[:, 2] > 0) & inside(pixels, size_of(self.image))
        if self.depth is not None:
            x, y = pixels[seen].astype(int).T
            seen[seen] = np.abs(self.depth[y, x] / local[seen, 2] - 1) < DEPTH_TOLERANCE
        return pixels, seen


def reconstruct(folder: Path) -> list[Photo]:
    """The photos that COLMAP registers with one shared camera. It is seeded and on one thread, so it repeats."""
    import pycolmap

    if not folder.is_dir():
        raise FileNotFoundError(f"there is no scene {folder}")
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    pycolmap.set_random_seed(0)
    with tempfile.TemporaryDirectory() as work:
        database = Path(work) / "database.db"
        extraction = pycolmap.FeatureExtractionOptions(num_threads=1)
        pycolmap.extract_features(database, folder, [], pycolmap.CameraMode.SINGLE, extraction_options=extraction)
        seeded = pycolmap.TwoViewGeometryOptions()
        seeded.ransac.random_seed = 0
        pycolmap.match_exhaustive(database, pycolmap.FeatureMatchingOptions(num_threads=1), verification_options=seeded)
        mapping = pycolmap.IncrementalPipelineOptions(num_threads=1, random_seed=0)
        models = pycolmap.incremental_mapping(database, folder, work, mapping)
    if not models:
        raise ValueError(f"COLMAP could not reconstruct {folder}")
    model, photos = max(models.values(), key=lambda found: found.num_reg_images()), []
    for image in sorted((model.images[index] for index in model.reg_image_ids()), key=lambda image: image.name):
        focal, x, y, radial = model.cameras[image.camera_id].params
        K = np.array([[focal, 0, x - 0.5], [0, focal, y - 0.5], [0, 0, 1]])
        pixels = cv2.undistort(read_rgb(folder / image.name), K, np.array([radial, 0, 0, 0]))
        points = np.array([model.points3D[seen.point3D_id].xyz for seen in image.get_observation_points2D()])
        pose = np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])
        photos.append(Photo(f"{folder.name}_{Path(image.name).stem}", pixels, K, pose, points))
    return photos


def read_scan(folder: Path) -> list[Photo]:
    """JPEGs with `K.txt`, one camera-to-world matrix a line in `poses.txt`, and `depth/*.png` in millimetres."""
    K, poses, photos = np.loadtxt(folder / "K.txt"), np.loadtxt(folder / "poses.txt").reshape(-1, 4, 4), []
    for path, camera_to_world in zip(sorted(folder.glob("*.jpg")), poses, strict=True):
        depth = np.asarray(Image.open(folder / "depth" / f"{path.stem}.png")) / 1000
        y, x = DEPTH_STEP_PX * np.array(np.nonzero(depth[::DEPTH_STEP_PX, ::DEPTH_STEP_PX]))
        local = np.column_stack([x, y, np.ones(len(x))]) @ np.linalg.inv(K).T * depth[y, x, None]
        points = local @ camera_to_world[:3, :3].T + camera_to_world[:3, 3]
        photos.append(
            Photo(f"{folder.name}_{path.stem}", read_rgb(path), K, np.linalg.inv(camera_to_world), points, depth)
        )
    return photos
