"""One photo in every form that users bring gives the same pixels."""

import io
import os
import threading

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from s3match.decoding import read_header
from s3match.images import read_grey, read_rgb

GAIN_MAP = Image.new("L", (8, 8))


@pytest.fixture(scope="module")
def rgb(photos):
    pixels = cv2.resize(photos["coffee"], (90, 62), interpolation=cv2.INTER_AREA)
    pixels.flags.writeable = False
    return pixels


def luma(rgb):
    return rgb @ [0.299, 0.587, 0.114]


def assert_shows(image, rgb, tolerance=0.5):
    grey = read_grey(image)
    assert grey.mask is None and grey.pixels.dtype == np.uint8 and grey.pixels.shape == rgb.shape[:2]
    assert grey.pixels.flags.c_contiguous and grey.pixels.flags.writeable
    assert np.abs(grey.pixels - luma(rgb)).mean() <= tolerance


def assert_shows_stretched(image, rgb):
    pixels = read_grey(image).pixels
    assert np.corrcoef(pixels.ravel(), luma(rgb).ravel())[0, 1] > 0.999 and len(np.unique(pixels)) > 150


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_exif_orientations(rgb, tmp_path, suffix, orientation):
    path, tagged = tmp_path / f"photo.{suffix}", Image.fromarray(rgb)
    tagged.info["exif"] = exif(orientation).tobytes()
    upright = np.asarray(ImageOps.exif_transpose(tagged))
    options = {"quality": 98, "speed": 10} if suffix != "tif" else {}
    tagged.save(path, exif=exif(orientation), **options)
    header = read_header(path)
    assert (header.width, header.height, header.orientation) == (90, 62, orientation)
    assert_shows(path, upright, 2)
    assert np.abs(read_rgb(path) - upright.astype(int)).mean() < 5
    with Image.open(path) as image:
        assert_shows(image, upright, 2)


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("cmyk.jpg", "CMYK", {"quality": 98}, 2),
        ("progressive.jpg", "RGB", {"quality": 98, "progressive": True}, 2),
        ("without_ycbcr.jpg", "RGB", {"quality": 98, "keep_rgb": True}, 2),
        ("bad_exif.jpg", "RGB", {"quality": 98, "exif": b"Exif\0\0not a TIFF header", "dpi": (72, 72)}, 2),
        ("grey.jpg", "L", {"quality": 98}, 2),
        ("phone.jpg", "RGB", {"quality": 98, "format": "MPO", "save_all": True, "append_images": [GAIN_MAP]}, 2),
        ("alpha.png", "RGBA", {}, 0.5),
        ("grey_alpha.png", "LA", {}, 0.5),
        ("palette.png", "P", {}, 3),
        ("palette.tif", "P", {}, 3),
        ("palette.gif", "P", {}, 3),
        ("cmyk.tif", "CMYK", {}, 0.5),
        ("lzw.tif", "RGB", {"compression": "tiff_lzw"}, 0.5),
        ("jpeg.tif", "YCbCr", {"compression": "jpeg", "quality": 98}, 2),
        ("lossless.webp", "RGB", {"lossless": True}, 0.5),
        ("photo.bmp", "RGB", {}, 0.5),
        ("photo.ppm", "RGB", {}, 0.5),
        ("photo.jp2", "RGB", {}, 0.5),
        ("really a png.JPG", "RGB", {"format": "PNG"}, 0.5),
        ("really a tiff", "RGB", {"format": "TIFF"}, 0.5),
        ("фото 写真 é.JPEG", "RGB", {"quality": 98}, 2),
    ],
)
def test_file_formats(rgb, tmp_path, name, mode, options, tolerance):
    Image.fromarray(rgb).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, **options)
    assert_shows(str(tmp_path / name), rgb, tolerance)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(rgb, tmp_path, orientation):
    pillow_heif.from_pillow(Image.fromarray(rgb)).save(
        tmp_path / "p.heic", quality=95, exif=exif(orientation).tobytes()
    )
    assert_shows(tmp_path / "p.heic", np.rot90(rgb, -(orientation == 6)), 2)


def test_a_pipe(rgb):
    data, (source, sink) = io.BytesIO(), os.pipe()
    Image.fromarray(rgb).save(data, "PNG")
    threading.Thread(target=lambda: (os.write(sink, data.getvalue()), os.close(sink))).start()
    assert_shows(f"/dev/fd/{source}", rgb)
    os.close(source)


@pytest.mark.parametrize("suffix", ["png", "ppm", "tif"])
def test_sixteen_bit_colour(rgb, tmp_path, suffix):
    for gain, check in (257, assert_shows), (4, assert_shows_stretched):
        cv2.imwrite(str(tmp_path / f"deep.{suffix}"), rgb[..., ::-1].astype(np.uint16) * gain)
        check(tmp_path / f"deep.{suffix}", rgb)


def test_twelve_bit_grey(rgb, tmp_path):
    values = (luma(rgb) * 16).astype(np.uint16)
    Image.fromarray(values).save(tmp_path / "12.png", exif=exif(8))
    (tmp_path / "12.pgm").write_bytes(b"P5 90 62 4095\n" + values.astype(">u2").tobytes())
    assert_shows_stretched(tmp_path / "12.png", np.rot90(rgb))
    assert_shows_stretched(tmp_path / "12.pgm", rgb)


TIFFS = {
    "12-bit": lambda rgb: ((luma(rgb) * 16).astype(np.uint16), {}),
    "thermal": lambda rgb: ((29000 + luma(rgb) * 2).astype(np.uint16), {"byteorder": ">"}),
    "celsius": lambda rgb: ((luma(rgb) / 30 - 12).astype(np.float32), {"compression": "zlib"}),
    "signed": lambda rgb: ((luma(rgb) * 9 - 1000).astype(np.int16), {"bigtiff": True}),
    "half": lambda rgb: ((rgb / 255).astype(np.float16), {"photometric": "rgb"}),
    "planar": lambda rgb: (np.moveaxis(rgb, 2, 0) * np.uint16(16), {"photometric": "rgb", "planarconfig": "separate"}),
    "tiled": lambda rgb: (rgb * np.uint16(16), {"photometric": "rgb", "tile": (32, 32)}),
    "infrared": lambda rgb: (np.dstack([rgb, 0 * rgb[..., 0]]), {"photometric": "rgb", "extrasamples": [0]}),
    "pages": lambda rgb: (np.stack([luma(rgb), 0 * luma(rgb)]), {"photometric": "minisblack"}),
}


@pytest.mark.parametrize("name", TIFFS)
def test_scientific_tiffs(rgb, tmp_path, name):
    values, options = TIFFS[name](rgb)
    tifffile.imwrite(tmp_path / "data.tif", values, **options)
    assert_shows_stretched(tmp_path / "data.tif", rgb)


def test_a_hot_pixel_does_not_flatten_the_rest(rgb):
    values = 8000 + luma(rgb)
    values[3, 3] = 65535
    assert len(np.unique(read_grey(values).pixels)) > 150


def test_a_dark_photo_is_stretched_for_matching_but_keeps_its_colours(rgb):
    assert np.ptp(read_grey(rgb // 8).pixels) > 150 and np.array_equal(read_rgb(rgb // 8), rgb // 8)


@given(
    channels=st.sampled_from([None, 1, 3, 4]),
    depth=st.sampled_from([("u1", 255), ("u2", 65535), ("i8", 255), ("f2", 1), ("f4", 1), ("f4", 255), ("f8", 1)]),
    layout=st.sampled_from(["plain", "first", "batch", "strided", "fortran", "reversed"]),
    tensor=st.booleans(),
)
def test_arrays_and_tensors(rgb, channels, depth, layout, tensor):
    values = luma(rgb)[..., None] if channels in (None, 1) else np.dstack([rgb, np.full((62, 90), 255)])[..., :channels]
    values = (values * (depth[1] / 255) + 0.5 * (depth[0][0] != "f")).astype(depth[0])
    values = values[..., 0] if channels is None else values
    first = np.moveaxis(np.atleast_3d(values), 2, 0)
    values = {
        "plain": values,
        "first": first,
        "batch": first[None],
        "strided": values.repeat(2, 1)[:, ::2],
        "fortran": np.asfortranarray(values),
        "reversed": values if tensor else values[::-1].copy()[::-1],
    }[layout]
    before, image = values.copy(), torch.from_numpy(values) if tensor else values
    values.flags.writeable = False
    assert_shows(image, rgb)
    assert np.array_equal(values, before) and not np.shares_memory(read_grey(image).pixels, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_requires_gradients(rgb, dtype):
    assert_shows((torch.tensor(rgb).permute(2, 0, 1) / 255).to(dtype).requires_grad_(), rgb)


def test_a_normalised_tensor(rgb):
    assert_shows_stretched((torch.tensor(rgb) / 255 - 0.45) / 0.225, rgb)


@pytest.mark.parametrize("form", ["png", "webp", "tif", "palette", "array", "nan", "masked", "no data"])
def test_transparent_and_missing_pixels_are_masked_whatever_they_hide(rgb, tmp_path, form):
    visible, results = np.indices((62, 90))[1] >= 30, []
    for hidden in 0, 255:
        rgba = np.dstack([np.where(visible[..., None], rgb, hidden), visible * 200]).astype(np.uint8)
        image = tmp_path / "image"
        if form == "palette":
            indices = Image.fromarray(np.where(visible, luma(rgb).clip(1, 254), hidden).astype(np.uint8))
            indices.convert("P").save(image, "PNG", transparency=hidden)
        elif form == "no data":
            marked = np.where(visible, luma(rgb), -9999 - hidden).astype(np.int16)
            tifffile.imwrite(image, marked, extratags=[(42113, "s", 0, str(-9999 - hidden))])
        elif form in ("png", "webp", "tif"):
            Image.fromarray(rgba).save(image := image.with_suffix(f".{form}"), lossless=True, exact=True)
        else:
            masked = np.ma.array(luma(rgba[..., :3]), mask=~visible)
            image = {"array": rgba, "nan": masked.filled(np.inf if hidden else np.nan), "masked": masked}[form]
        results.append(read_grey(image))
        assert np.array_equal(results[-1].mask, visible)
    assert np.array_equal(*(grey.pixels for grey in results))
    assert np.abs(results[0].pixels - luma(rgb))[visible].mean() < 1


def test_masks_in_any_form(rgb, tmp_path):
    keep = np.indices((62, 90)).sum(0) > 40
    Image.fromarray(np.rot90(keep)).save(tmp_path / "turned.png", exif=exif(6))
    blue = (keep[..., None] * [0, 0, 1]).astype(np.uint8)
    forms = keep, keep * 0.01, torch.tensor(keep)[None], Image.fromarray(keep), blue, tmp_path / "turned.png"
    for mask in forms:
        found = read_grey(rgb, mask).mask
        assert np.array_equal(found, keep) and not np.shares_memory(found, keep)


def test_masked_values_do_not_set_the_contrast(rgb):
    keep = np.indices((62, 90))[1] >= 30
    assert len(np.unique(read_grey(np.where(keep, 20 + luma(rgb) / 50, -9999), keep).pixels)) > 150
