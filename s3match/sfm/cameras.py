"""Which photos share a camera, and its first parameters."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pycolmap

from s3match.sfm.options import Options
from s3match.sfm.photos import Photo

ORIGIN = 0.5  # px, where COLMAP has the centre of the first pixel
DEFAULT_FOCAL = 1.2  # of the longer side, as in COLMAP
SMALLEST_GUESS = 3  # photos; among mixed sizes, fewer of one size are more likely a coincidence


@dataclass(frozen=True)
class Calibration:
    """A camera for each photo. Shared ones have the same id, and ids count from 1 in the photos' order."""

    cameras: list[pycolmap.Camera]
    known: frozenset[int]  # photos whose intrinsics the user gave, which stay fixed
    guessed: frozenset[int]  # photos that share a camera on their size alone, until mapping tests it

    @property
    def fixed_ids(self) -> set[int]:
        return {self.cameras[index].camera_id for index in self.known}

    def split(self, groups: Mapping[int, Hashable]) -> Calibration:
        """With the guessed photos sharing a camera only if they also have the same value in `groups`."""
        keys = [(camera.camera_id, groups[i] if i in self.guessed else None) for i, camera in enumerate(self.cameras)]
        return Calibration(_numbered(keys, dict(zip(keys, self.cameras, strict=True))), self.known, frozenset())


def camera_of(model: pycolmap.Reconstruction, image_id: int) -> pycolmap.Camera:
    return model.camera(model.image(image_id).camera_id)


def calibrate(
    photos: Sequence[Photo], intrinsics: Mapping[str, tuple[float, ...]], options: Options, guess: bool
) -> Calibration:
    """With `guess`, photos of one size and without EXIF share a camera for now."""

    def group(photo: Photo) -> Hashable:
        if photo.name in intrinsics:
            return photo.size, photo.orientation, intrinsics[photo.name]
        if options.cameras == "auto":
            return photo.size, photo.lens or (None if guess or options.pairs == "sequential" else photo.name)
        shared_by = {"single": "", "per-folder": PurePosixPath(photo.name).parent, "per-image": photo.name}
        return photo.size, shared_by[options.cameras]

    keys = list(map(group, photos))
    members: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        members.setdefault(key, []).append(index)
    if options.cameras == "single" and len(sizes := {photo.size for photo in photos}) > 1:
        raise ValueError(f"the photos have {len(sizes)} sizes, so they cannot share a single camera: use cameras auto")
    guessed: list[int] = []
    for indices in members.values():
        if guess and keys[indices[0]] == (photos[indices[0]].size, None):
            if len(indices) >= min(SMALLEST_GUESS, len(photos)):
                guessed += indices
            else:
                for index in indices:
                    keys[index] = index
    cameras = {
        key: _known(photo, intrinsics[photo.name]) if photo.name in intrinsics else _first(photo, options.camera_model)
        for key, photo in dict(zip(keys, photos, strict=True)).items()
    }
    known = frozenset(index for index, photo in enumerate(photos) if photo.name in intrinsics)
    return Calibration(_numbered(keys, cameras), known, frozenset(guessed))


def _numbered(keys: Sequence[Hashable], cameras: Mapping) -> list[pycolmap.Camera]:
    numbered = {key: copy(cameras[key]) for key in dict.fromkeys(keys)}
    for camera_id, camera in enumerate(numbered.values(), 1):
        camera.camera_id = camera_id
    return [numbered[key] for key in keys]


def _first(photo: Photo, model: str) -> pycolmap.Camera:
    camera = pycolmap.Camera.create_from_model_name(0, model, DEFAULT_FOCAL * max(photo.size), *photo.size)
    if photo.lens and photo.path.suffix.lower() in (".jpg", ".jpeg"):
        with suppress(ValueError):  # COLMAP cannot read it, so mapping finds the focal length
            inferred = pycolmap.infer_camera_from_image(photo.path)
            camera = pycolmap.Camera.create_from_model_name(0, model, inferred.mean_focal_length(), *photo.size)
            camera.has_prior_focal_length = inferred.has_prior_focal_length
    return camera


def _known(photo: Photo, numbers: tuple[float, ...]) -> pycolmap.Camera:
    """`numbers` describe the upright image, with its first pixel centred on 0."""
    centre, right, down = photo.to_frame(np.array(numbers[2:4]) + [[0, 0], [1, 0], [0, 1]])
    if not ((centre > 0) & (centre < photo.size)).all() or numbers[0] < 0.05 * max(photo.size):
        raise ValueError(f"the intrinsics {numbers[:4]} do not fit {photo.name}: give them in its own pixels")
    turn = np.column_stack([right - centre, down - centre]).round()
    params = [*abs(turn) @ numbers[:2], *centre + ORIGIN]
    if len(numbers) == 8:
        k1, k2, p1, p2 = numbers[4:]
        params += [k1, k2, *(turn @ [p2, p1])[::-1]]  # (p2, p1) turns as a direction does
    model, (width, height) = "OPENCV" if len(numbers) == 8 else "PINHOLE", photo.size
    return pycolmap.Camera(model=model, width=width, height=height, params=params, has_prior_focal_length=True)
