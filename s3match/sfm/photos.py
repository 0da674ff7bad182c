"""The usable photos of a folder, and why the other files are not."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from s3match.coordinates import to_stored
from s3match.decoding import PHOTO_SUFFIXES, Header, naming_damage, read_header

log = logging.getLogger(__name__)
USUAL_SIZE = 1024  # px, the image size that thresholds in px are given for
MIRRORED = (2, 4, 5, 7)  # EXIF orientations
_LENS_TAGS = ("FocalLength", "FocalLengthIn35mmFilm", "DigitalZoomRatio", "LensModel", "BodySerialNumber")


@dataclass(frozen=True)
class Photo:
    """An image file, and the frame in which COLMAP sees it.

    That is the frame of its stored pixels. No camera takes a mirror image, so a mirrored file is seen upright.
    """

    name: str  # relative to the folder, with forward slashes
    path: Path
    mask: Path | None
    digest: str  # of the bytes of both
    size: tuple[int, int]  # width and height of the frame
    orientation: int  # EXIF's, from the frame to upright
    lens: tuple[str, ...]  # what EXIF says of the camera; empty without a focal length

    @property
    def pixel(self) -> float:
        """The factor on thresholds in px."""
        return max(1.0, max(self.size) / USUAL_SIZE)

    def to_frame(self, upright: np.ndarray) -> np.ndarray:
        return to_stored(upright, self.orientation, *self.size)


class Skipped(dict[str, str]):
    """The reason for each file that is left out, logged as it is found."""

    def add(self, name: str, reason: object) -> None:
        name, reason = (str(text).encode(errors="backslashreplace").decode() for text in (name, reason))
        self[name] = reason
        log.warning("skipped %s: %s", name, reason)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_photos(folder: Path, masks: Path | None, exclude: Collection[Path], skipped: Skipped) -> list[Photo]:
    """Photos under `folder` in natural order (frame2 before frame10), outside the folders in `exclude`."""
    if not folder.is_dir():
        raise NotADirectoryError(f"there is no folder {folder}")
    if masks and not masks.exists():
        raise FileNotFoundError(f"there is no mask or folder of masks {masks}")
    if masks and masks.samefile(folder):
        raise ValueError(f"the masks need a folder of their own, not that of the photos, {folder}")
    seen = {path.resolve() for path in (*exclude, masks) if path}
    photos: dict[str, Photo] = {}
    for path in _walk(folder, folder, seen, skipped):
        name = path.relative_to(folder).as_posix()
        try:
            photo = _read(path, name, masks)
        except (OSError, ValueError) as error:
            skipped.add(name, error)
            continue
        if (first := photos.setdefault(photo.digest, photo)) is not photo:
            skipped.add(name, f"it is a copy of {first.name}")
    found = list(photos.values())
    require_two(found, folder, skipped)
    if masks and (bare := [photo.name for photo in found if not photo.mask]):
        if len(bare) == len(found):
            raise FileNotFoundError(f"{masks} has no mask for any image: that of {bare[0]} would be {bare[0]}.png")
        log.warning("%d images have no mask and are used whole, such as %s", len(bare), bare[0])
    return found


def require_two(photos: list[Photo], folder: Path, skipped: Skipped) -> None:
    if len(photos) < 2:
        found = f"only one usable image, {photos[0].name}" if photos else "no usable images"
        others = f" ({len(skipped)} files were skipped)" if skipped else ""
        raise ValueError(f"{folder} holds {found}{others}: at least two overlapping photos are needed")


def _natural(path: Path) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))], path.name


def _walk(root: Path, folder: Path, seen: set[Path], skipped: Skipped) -> Iterator[Path]:
    """`seen` keeps links from leading in a circle."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=_natural):
        name = path.relative_to(root).as_posix()
        if Path(os.path.realpath(path)) in seen:
            continue
        if path.name.startswith("."):
            skipped.add(name, "it is hidden")
        elif not path.is_dir():
            yield path
        elif os.access(path, os.R_OK | os.X_OK):
            yield from _walk(root, path, seen, skipped)
        else:
            skipped.add(name, "the folder cannot be read")


def _read(path: Path, name: str, masks: Path | None) -> Photo:
    if path.suffix.lower() not in PHOTO_SUFFIXES:
        raise ValueError("it is not named as an image")
    if not path.is_file():
        raise ValueError("it is a broken link, or not an ordinary file")
    if name.encode(errors="replace").decode() != name:
        raise ValueError("COLMAP needs names in UTF-8, so rename it")
    header, mask = read_header(path), _find_mask(name, masks)
    size, orientation = (header.width, header.height), header.orientation
    if orientation in MIRRORED:
        log.warning("%s is stored mirrored: its camera and keypoints describe the upright image", name)
        size, orientation = size[::-1] if orientation >= 5 else size, 1
    digest = file_digest(path) + (file_digest(mask) if mask else "")
    return Photo(name, path.absolute(), mask and mask.absolute(), digest, size, orientation, _lens(path, header))


def _find_mask(name: str, masks: Path | None) -> Path | None:
    if masks is None or not masks.is_dir():
        return masks
    choices = masks / f"{name}.png", (masks / name).with_suffix(".png"), masks / name
    return next((path for path in choices if path.is_file()), None)


def _lens(path: Path, header: Header) -> tuple[str, ...]:
    if header.format == "TIFF" or header.width * header.height > (Image.MAX_IMAGE_PIXELS or np.inf):
        return ()  # Pillow may refuse these; the photos themselves then tell which share a camera
    with naming_damage(path), Image.open(path) as image:
        exif = image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    if not any(tags.get(ExifTags.Base[name]) for name in _LENS_TAGS[:2]):
        return ()
    return tuple(str(tags.get(ExifTags.Base[name])) for name in ("Make", "Model", *_LENS_TAGS))
