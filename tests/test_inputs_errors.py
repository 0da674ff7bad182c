"""Unusable input gets one clear error that names it."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import s3match
from s3match import decoding, geometry
from s3match.images import read_grey

FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "PPM"]


@pytest.fixture(scope="module")
def encoded(photos):
    files = {name: io.BytesIO() for name in FORMATS}
    for name, file in files.items():
        Image.fromarray(photos["coffee"][::8, ::8]).save(file, name, speed=10)
    return {name: file.getvalue() for name, file in files.items()}


@pytest.mark.parametrize("kept", [0.005, 0.5, 0.95])
@pytest.mark.parametrize("name", FORMATS)
def test_truncated_files(encoded, tmp_path, capfd, name, kept):
    (tmp_path / "cut.img").write_bytes(encoded[name][: int(kept * len(encoded[name]))])
    with pytest.raises(ValueError, match=r"cut\.img is .*(truncated|not an image)"):
        read_grey(tmp_path / "cut.img")
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF"])
@given(changes=st.dictionaries(st.integers(0, 250), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_gives_pixels_or_a_named_error(encoded, tmp_path_factory, name, changes):
    path = tmp_path_factory.getbasetemp() / "fuzzed.img"
    path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(encoded[name])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "MAX_PIXELS", 10**6)
        try:
            assert read_grey(path).pixels.ndim == 2
        except decoding.ImageError as error:
            assert "fuzzed.img" in str(error)


def test_files_that_are_no_photos(tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    (tmp_path / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    (tmp_path / "folder.jpg").mkdir()
    with tifffile.TiffWriter(tmp_path / "raw.dng") as raw:
        raw.write(np.zeros((8, 8), np.uint8), subfiletype=1, subifds=1)
        raw.write(np.zeros((80, 80), np.uint16))
    causes = {"missing": "No such file", "empty": "is empty", "page": "not an image", "script": "not an image"}
    for name, cause in [
        *((f"{k}.jpg", v) for k, v in causes.items()),
        ("folder.jpg", "directory"),
        ("raw.dng", "raw file"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause) as error:
            read_grey(tmp_path / name)
        assert name in str(error.value)


def test_heic_names_the_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "p.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    monkeypatch.setattr(decoding, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"p\.heic .*s3match\[heic\]"):
        read_grey(tmp_path / "p.heic")


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (None, "not NoneType"),
        (b"\xff\xd8", "not bytes"),
        (np.zeros(9), r"shape \(9,\)"),
        (np.zeros((9, 9, 7)), r"shape \(9, 9, 7\)"),
        (torch.zeros(2, 3, 9, 9), r"shape \(2, 3, 9, 9\)"),
        (np.zeros((0, 9)), "no pixels"),
        (np.zeros((9, 9), complex), "real numbers"),
        (np.broadcast_to(np.uint8(0), (30000, 30000)), "limit is 500 megapixels"),
    ],
    ids=range(8),
)
def test_objects_that_are_no_images(matcher, image, cause):
    with pytest.raises(ValueError, match=f"image b .*{cause}"):
        matcher.match(np.zeros((1, 1)), image)


def test_a_mask_of_the_wrong_size(matcher, assets):
    with pytest.raises(ValueError, match=r"mask of image a is 500 x 741, but .*a\.jpg is 741 x 500"):
        matcher.match(assets / "a.jpg", assets / "b.jpg", mask_a=np.ones((741, 500)))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"preset": "best"}, "'best'.*balanced"),
        ({"device": "cuda:99"}, "'cuda:99'"),
        ({"device": "gpu"}, "'gpu'"),
        ({"max_keypoints": 10**6}, "max_keypoints .*32768"),
        ({"max_size": 0}, "max_size"),
        ({"min_score": 50}, "min_score .*0 to 1"),
        ({"keypoints": 100}, "'keypoints'.*max_keypoints"),
        ({"weights": "nowhere.safetensors"}, "nowhere.safetensors"),
        ({"weights": __file__}, "test_inputs_errors.py"),
    ],
)
def test_bad_options(options, named):
    with pytest.raises((ValueError, OSError), match=named):
        s3match.Matcher(**options)


def test_a_list_of_pairs_is_checked_before_any_work(matcher, assets, monkeypatch):
    monkeypatch.setattr(s3match.matcher, "extract", None)
    a, b = assets / "a.jpg", assets / "b.jpg"
    with pytest.raises(FileNotFoundError, match="c.jpg"):
        matcher.match_many([(a, b), (a, assets / "c.jpg")])
    with pytest.raises(ValueError, match="item 0 .*two images"):
        matcher.match_many([a, b])
    with pytest.raises(ValueError, match="'magic'.*spectral"):
        matcher.match_many([(a, b)], solver="magic")


@pytest.mark.parametrize("K", [np.eye(4), [[500, 0, 0], [0, 500, 0], [320, 240, 1]], np.zeros((3, 3)), 500, "K.txt"])
def test_bad_intrinsics(K):
    with pytest.raises(ValueError, match="K_b must be a 3 x 3"):
        geometry.relative_pose(np.zeros((0, 2)), np.zeros((0, 2)), np.eye(3), K, 1)


def claiming(data, name, width, height):
    """A small file whose header claims this size."""
    if name == "JPEG":
        start = data.index(b"\xff\xc0") + 5
        return data[:start] + struct.pack(">HH", height, width) + data[start + 4 :]
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from s3match.decoding import ImageError, read_pixels

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 450 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        print(read_pixels(path, grey=True).shape)
    except ImageError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_a_memory_cap_a_phone_photo_is_read_and_larger_claims_are_refused(encoded, tmp_path):
    paths = [tmp_path / name for name in ("phone.jpg", "huge.jpg", "huge.png", "huge.tif")]
    flat = io.BytesIO()
    Image.new("RGB", (16, 16), "grey").save(flat, "JPEG")
    # A flat JPEG is one 16 x 16 block after another, each of them these four bytes.
    block = bytes.fromhex("28a28a00")
    assert flat.getvalue().endswith(block + b"\xff\xd9")
    paths[0].write_bytes(claiming(flat.getvalue(), "JPEG", 16320, 12240)[:-6] + block * 1020 * 765 + b"\xff\xd9")
    for path, name in zip(paths[1:3], ("JPEG", "PNG"), strict=True):
        path.write_bytes(claiming(encoded[name], name, 60000, 60000))
    paths[3].write_bytes(encoded["TIFF"])
    with tifffile.TiffFile(paths[3], mode="r+b") as file:
        for tag in "ImageWidth", "ImageLength":
            file.pages.first.tags[tag].overwrite(60000)
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, check=True)
    refusals = [f"{path} has 60000 x 60000 pixels; the limit is 500 megapixels" for path in paths[1:]]
    assert run.stdout.splitlines() == ["(12240, 16320)", *refusals] and "Warning" not in run.stderr
