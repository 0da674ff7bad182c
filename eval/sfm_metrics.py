"""The accuracy of a reconstruction against true poses."""

from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from eval.metrics import auc
from eval.truth import pose_error

if TYPE_CHECKING:
    import pycolmap

AUC_DEGREES = 5


def read_poses(path: Path) -> dict[str, np.ndarray]:
    """World-to-camera matrices by name, from lines of a name, K (9) and the matrix (16)."""
    lines = map(str.split, path.read_text().splitlines())
    return {name: np.array(numbers[9:], float).reshape(4, 4) for name, *numbers in filter(None, lines)}


def pose_errors(model: pycolmap.Reconstruction, poses: dict[str, np.ndarray]) -> list[float]:
    """In degrees, of the relative pose of each pair of `poses`. An unregistered image fails its pairs."""
    found = {image.name: image.cam_from_world() for image in map(model.image, model.reg_image_ids())}
    errors = []
    for a, b in combinations(poses, 2):
        if a in found and b in found:
            a_to_b, truth = found[b] * found[a].inverse(), poses[b] @ np.linalg.inv(poses[a])
            errors.append(pose_error(a_to_b.rotation.matrix(), a_to_b.translation, truth))
        else:
            errors.append(np.inf)
    return errors


def pose_auc(model: pycolmap.Reconstruction, poses: dict[str, np.ndarray]) -> float:
    return auc(pose_errors(model, poses), AUC_DEGREES)
