"""The report: one HTML page that holds its data, its pictures and its script."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from s3match.sfm.collection import Collection
from s3match.sfm.models import point_cloud
from s3match.sfm.tracks import Pair, Scene

MOST_POINTS = 60_000  # of a model
SAMPLE_PAIRS, SAMPLE_MATCHES = 6, 80


def write_report(
    path: Path,
    collection: Collection,
    scene: Scene,
    models: Sequence[pycolmap.Reconstruction],
    unregistered: Mapping[str, str],
    skipped: Mapping[str, str],
) -> None:
    ranked = sorted(scene.matches, key=lambda pair: -len(scene.matches[pair]))
    shown = [ranked[index] for index in np.unique(np.linspace(0, len(ranked) - 1, SAMPLE_PAIRS).astype(int))]
    data = {
        "names": [photo.name for photo in scene.photos],
        "models": [_model(model, scene) for model in models],
        "pairs": [[*pair, len(matches)] for pair, matches in scene.matches.items()],
        "samples": [_sample(collection, pair, scene.matches[pair]) for pair in shown],
        "unregistered": list(unregistered.items()),
        "skipped": list(skipped.items()),
    }
    # With no "<" in it, no file name can end the script element. The page shows names by textContent alone.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    path.write_text((files(__package__) / "report.html").read_text("utf-8").replace("{{data}}", text), "utf-8")


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _model(model: pycolmap.Reconstruction, scene: Scene) -> dict[str, Any]:
    positions, colours = (values[:: -(-len(values) // MOST_POINTS)] for values in point_cloud(model))
    cameras = []
    for image in map(model.image, sorted(model.reg_image_ids())):
        camera, turn = model.camera(image.camera_id), image.cam_from_world().rotation.matrix()
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * np.array([camera.width, camera.height]) / 2
        rays = np.column_stack([corners / camera.mean_focal_length(), np.ones(4)]) @ turn
        down = np.diff(scene.photos[image.image_id - 1].to_frame(np.array([[0.0, 0], [0, 1]])), axis=0)[0] @ turn[:2]
        shape = {"centre": image.projection_center(), "rays": rays, "down": down}
        cameras.append({"photo": image.image_id - 1} | {key: value.round(4).tolist() for key, value in shape.items()})
    return {
        "positions": _encoded(positions.astype("<f4")),
        "colours": _encoded(colours.astype(np.uint8)),
        "cameras": cameras,
        "points": model.num_points3D(),
        "track": model.compute_mean_track_length(),
        "error": model.compute_mean_reprojection_error(),
    }


def _sample(collection: Collection, pair: Pair, matches: np.ndarray) -> dict[str, Any]:
    """Both photos' thumbnails, and some matches as shares of their upright widths and heights."""
    sides, few = [], matches[:: -(-len(matches) // SAMPLE_MATCHES)]
    for index, chosen in zip(pair, few.T, strict=True):
        sketch, photo = collection.sketch(index), collection.photos[index]
        points = (sketch["keypoints"][chosen] + 0.5) / photo.size[:: -1 if photo.orientation >= 5 else 1]
        sides.append({"photo": index, "jpeg": _encoded(sketch["thumbnail"]), "points": points.round(4).tolist()})
    return {"sides": sides, "matches": len(matches)}
