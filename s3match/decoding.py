"""Image files to upright pixels. Libraries decode; orientation, bit depth and transparency are settled here."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from s3match.storage import FilePath

MAX_PIXELS = 500_000_000
PHOTO_SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png tif tiff webp avif bmp ppm pgm pnm heic heif jp2".split()  # noqa: SIM905
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
_pillow_settings = threading.Lock()


class ImageError(ValueError):
    """An image that cannot be used. The message names it."""


@dataclass(frozen=True)
class Header:
    """The size of the stored pixels, and the EXIF orientation (1-8) that turns them upright."""

    width: int
    height: int
    orientation: int
    format: str


def check_size(width: int, height: int, name: object) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{name} has {width} x {height} pixels; the limit is {MAX_PIXELS // 10**6} megapixels")
    if width * height == 0:
        raise ImageError(f"{name} has no pixels")


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _orientation(value: object) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


@contextmanager
def naming_damage(name: object) -> Iterator[None]:
    """Decoders raise many kinds of error on damaged data; users get one."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not an image, or is damaged") from error
    except Exception as error:
        raise ImageError(f"{name} is damaged or truncated ({error})") from error


def _signature(path: FilePath) -> bytes:
    with Path(path).open("rb") as file:
        start = file.read(32)
    if not start:
        raise ImageError(f"{path} is empty")
    return start


def _open(path: FilePath, signature: bytes) -> Image.Image:
    is_heic = signature[4:].startswith(_HEIC_BRANDS) and b"avif" not in signature
    if is_heic:
        if not find_spec("pillow_heif"):
            raise ImageError(
                f"{path} is a HEIC photo, which needs the extra: pip install 'pillow-heif' (s3match[heic])"
            )
        import pillow_heif

        pillow_heif.register_heif_opener()
    # Pillow's own limit is a global below today's phone photos. Ours replaces it while the header is read.
    with _pillow_settings, warnings.catch_warnings(action="ignore"):
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    try:
        check_size(*image.size, path)
    except ImageError:
        image.close()
        raise
    return image


def read_header(path: FilePath) -> Header:
    signature = _signature(path)
    with naming_damage(path):
        if signature.startswith(_TIFF_SIGNATURES):
            import tifffile

            with tifffile.TiffFile(path) as file:
                page = file.pages.first
                check_size(page.imagewidth, page.imagelength, path)
                return Header(page.imagewidth, page.imagelength, _orientation(page.tags.valueof("Orientation")), "TIFF")
        with _open(path, signature) as image:
            return Header(*image.size, _orientation(image.getexif().get(ExifTags.Base.Orientation)), str(image.format))


def from_pillow(image: Image.Image) -> np.ndarray:
    """Upright (H, W) or (H, W, C) pixels at their own depth; a second or fourth channel is alpha."""
    image.load()  # first, as Pillow turns a TIFF while loading it, and then drops the tag
    orientation = _orientation(image.getexif().get(ExifTags.Base.Orientation))
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return turn_upright(np.asarray(image), orientation)


def _read_tiff(path: FilePath) -> np.ndarray | None:
    """Pixels of a grey or RGB TIFF of any depth, which Pillow and OpenCV each get wrong in some layouts."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            return None
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file.filehandle.size:
            raise ImageError(f"{path} is truncated")
        planes = page.asarray(squeeze=False)[:, 0]
        pixels = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        # Extra samples that are not alpha are further spectral bands.
        colours = 3 if pixels.shape[2] - (alpha := any(page.extrasamples[-1:])) >= 3 else 1
        pixels = pixels if pixels.shape[2] == colours + alpha else pixels[..., [*range(colours), *[-1] * alpha]]
        if (no_data := page.tags.valueof("GDAL_NODATA")) is not None and pixels.itemsize > 1:
            pixels = np.where(pixels == page.nodata, np.float32("nan"), pixels) if no_data else pixels
        return pixels


def read_pixels(path: FilePath) -> np.ndarray:
    """Upright (H, W) or (H, W, C) pixels at the file's own depth; a second or fourth channel is alpha."""
    signature = _signature(path)
    with naming_damage(path):
        if signature.startswith(_TIFF_SIGNATURES):
            header = read_header(path)
            if (pixels := _read_tiff(path)) is not None:
                return turn_upright(pixels, header.orientation)
        with _open(path, signature) as image:
            layout = str(image.tile[0].args) if image.format in ("PNG", "PPM") else ""
            deep_colour = image.mode in ("RGB", "RGBA") and (
                ";16" in layout or image.tile[:1] and image.tile[0].codec_name == "ppm"
            )
            if not deep_colour:
                return from_pillow(image)
        # Pillow would cut these to 8 bits, which leaves little of 12-bit data.
        bgr = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
        return turn_upright(bgr[..., [2, 1, 0, 3][: bgr.shape[2]]], read_header(path).orientation)
