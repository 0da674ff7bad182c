"""Image files to upright pixels. Libraries decode; orientation, bit depth and transparency are settled here."""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from s3match.storage import FilePath

if TYPE_CHECKING:
    from tifffile import TiffPage

MAX_PIXELS = 500_000_000
PHOTO_SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png tif tiff webp avif bmp ppm pgm pnm heic heif jp2".split()  # noqa: SIM905
)
# Pillow knows many more, and runs Ghostscript on some.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "AVIF", "JPEG2000", "TIFF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
_TURNS = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
_pillow_limit = threading.Lock()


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
    if orientation in _TURNS and pixels.dtype == np.uint8:  # what cameras write; NumPy copies it five times slower
        turned = cv2.rotate(pixels, _TURNS[orientation])
        return turned.reshape(turned.shape[:2] + pixels.shape[2:])
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _orientation(tag: object) -> int:
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def _exif_orientation(image: Image.Image) -> int:
    try:
        return _orientation(image.getexif().get(ExifTags.Base.Orientation))
    except SyntaxError, struct.error:  # viewers show a photo with damaged EXIF as it is stored
        return 1


@contextmanager
def naming_damage(name: object) -> Iterator[None]:
    """Decoders raise many kinds of error on damaged data; users get one."""
    try:
        yield
    except ImageError, MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not an image, or is damaged") from error
    except Exception as error:
        raise ImageError(f"{name} is damaged or truncated ({error})") from error


@contextmanager
def _opened(path: FilePath) -> Iterator[BinaryIO]:
    with Path(path).open("rb") as file, naming_damage(path):
        yield file if file.seekable() else io.BytesIO(file.read())


def _start(file: BinaryIO, count: int = 64) -> bytes:
    file.seek(0)
    data = file.read(count)
    file.seek(0)
    return data


def _pillow_header(file: BinaryIO, path: FilePath) -> ImageFile.ImageFile:
    signature = _start(file)
    if not signature:
        raise ImageError(f"{path} is empty")
    reader = partial(Image.open, formats=_PILLOW_FORMATS)
    if signature[4:].startswith(_HEIC_BRANDS) and b"avif" not in signature:
        if not find_spec("pillow_heif"):
            raise ImageError(f"{path} is a HEIC photo, which needs the extra s3match[heic]: pip install pillow-heif")
        reader = import_module("pillow_heif").HeifImageFile
    # Pillow's own limit is a global below today's phone photos. Ours replaces it while the header is read.
    with _pillow_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = reader(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    check_size(*image.size, path)
    return image


@contextmanager
def _tiff_page(file: BinaryIO, path: FilePath) -> Iterator[TiffPage]:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength, path)
        if page.is_reduced and page.subifds:
            raise ImageError(f"{path} is a camera raw file, with only a preview developed: export it as JPEG or TIFF")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
            raise ImageError(f"{path} is truncated")
        yield page


def read_header(path: FilePath) -> Header:
    with _opened(path) as file:
        if _start(file).startswith(_TIFF_SIGNATURES):
            with _tiff_page(file, path) as page:
                return Header(page.imagewidth, page.imagelength, _orientation(page.tags.valueof("Orientation")), "TIFF")
        image = _pillow_header(file, path)
        return Header(*image.size, _exif_orientation(image), str(image.format))


def from_pillow(image: Image.Image) -> np.ndarray:
    """Upright (H, W) or (H, W, C) pixels at their own depth; a second or fourth channel is alpha."""
    image.load()  # first, as Pillow turns a TIFF while loading it, and then drops the tag
    orientation = _exif_orientation(image)
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return turn_upright(np.asarray(image), orientation)


def _tiff_pixels(page: TiffPage) -> np.ndarray | None:
    """Pixels of a grey or RGB TIFF of any depth, which Pillow and OpenCV each get wrong in some layouts."""
    from tifffile import COMPRESSION, PHOTOMETRIC

    is_jpeg = (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)  # which decodes to RGB
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not is_jpeg:
        return None
    planes = page.asarray(squeeze=False)[:, 0]
    pixels = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    # Extra samples that are not alpha are further spectral bands.
    alpha = any(page.extrasamples[-1:])
    colours = 3 if pixels.shape[2] - alpha >= 3 else 1
    if pixels.shape[2] != colours + alpha:
        pixels = pixels[..., [*range(colours), *[-1] * alpha]]
    if "GDAL_NODATA" in page.tags and pixels.itemsize > 1:
        pixels = np.where((pixels[..., :colours] == page.nodata).all(2, keepdims=True), np.float32("nan"), pixels)
    return turn_upright(pixels, _orientation(page.tags.valueof("Orientation")))


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow would cut the pixels to 8 bits, which leaves little of 12-bit data, or scale them in Python."""
    if image.format == "PNG":
        return image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args)
    return image.format == "PPM" and image.tile[0].codec_name == "ppm"


def read_pixels(path: FilePath, grey: bool = False) -> np.ndarray:
    """Upright (H, W) or (H, W, C) pixels at the file's own depth; a second or fourth channel is alpha.

    With `grey`, only the brightness of a JPEG is decoded, in half the time and a third of the memory.
    """
    with _opened(path) as file:
        if _start(file).startswith(_TIFF_SIGNATURES):
            with _tiff_page(file, path) as page:
                if (pixels := _tiff_pixels(page)) is not None:
                    return pixels
        image = _pillow_header(file, path)
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB)
        elif _is_deep(image):
            flags = cv2.IMREAD_UNCHANGED
        else:
            return from_pillow(image)
        orientation = _exif_orientation(image)
        pixels = cv2.imdecode(np.frombuffer(_start(file, -1), np.uint8), flags)
        if pixels is None:  # Pillow says why, or reads a JPEG that lacks only its end marker
            return from_pillow(image)
        if flags == cv2.IMREAD_UNCHANGED and pixels.ndim == 3:
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
        return turn_upright(pixels, orientation)
