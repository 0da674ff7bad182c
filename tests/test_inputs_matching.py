"""The matcher on odd images, and inside other people's programs."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import s3match
from s3match import geometry, warping
from s3match.coordinates import fit_canvas

K = np.array([[400.0, 0, 160], [0, 400, 120], [0, 0, 1]])


@pytest.fixture(scope="module")
def quick():
    return s3match.Matcher(device="cpu", max_size=320, max_keypoints=512)


@pytest.fixture(scope="module")
def pair(photos):
    return tuple(cv2.resize(photos[name], (371, 250), interpolation=cv2.INTER_AREA) for name in "ab")


@pytest.fixture(scope="module")
def expected(quick, pair):
    matches = quick.match(*pair)
    assert len(matches) > 100
    return matches


def assert_same(first, second):
    for name in "indices", "points_a", "points_b", "scores":
        assert np.array_equal(getattr(first, name), getattr(second, name))


def assert_empty(matches):
    assert matches.points_a.shape == matches.points_b.shape == matches.indices.shape == (0, 2)
    assert matches.scores.shape == (0,) and matches.indices.dtype == np.int64
    assert matches.homography() is matches.fundamental() is matches.relative_pose(K, K) is None


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


FEATURELESS = {
    "black": np.zeros((60, 80), np.uint8),
    "white": np.ones((60, 80, 3)),
    "nan": np.full((60, 80), np.nan),
    "transparent": noise(60, 80, 4) * np.uint8([1, 1, 1, 0]),
    "1x1": noise(1, 1),
    "2x3": noise(2, 3),
    "row": noise(1, 5000),
    "column": noise(5000, 2),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FEATURELESS)
def test_featureless_images_match_nothing(quick, pair, tmp_path, name):
    quick.extract(FEATURELESS[name]).save(tmp_path / "features")
    features = s3match.Features.load(tmp_path / "features")
    assert features.keypoints.shape == (0, 2) and len(features.scores) == len(features.descriptors) == 0
    for solver in "auto", "spectral", "nearest":
        assert_empty(quick.match(features, features, solver=solver))
    assert_empty(quick.match(pair[0], features))


@pytest.mark.parametrize("shape", [(9, 9), (1, 700), (120, 160)], ids=str)
def test_unrelated_noise_matches_nothing(quick, shape):
    assert_empty(quick.match(noise(*shape), noise(*shape, seed=1)))


def test_a_long_strip_is_never_turned_onto_a_huge_canvas(monkeypatch):
    def checked(*given):
        affine, canvas = fit_canvas(*given)
        assert canvas[0] * canvas[1] < 4e6
        return affine, canvas

    monkeypatch.setattr(warping, "fit_canvas", checked)
    assert_empty(s3match.Matcher(max_size=256, max_keypoints=64).match(noise(24, 4000), noise(24, 4000, seed=1)))


def test_a_thin_strip_matches(quick, photos, tmp_path):
    matches = quick.match(photos["a"][200:240, :700], photos["a"][200:240, 30:730])
    assert len(matches) > 20 and np.percentile(np.abs(matches.points_a - matches.points_b - [30, 0]), 95) < 1
    matches.plot(tmp_path / "strip.png")
    assert Image.open(tmp_path / "strip.png").width > 1000


def test_masks_that_leave_nothing_or_too_little(quick, pair):
    mask = np.zeros((250, 371), bool)
    assert_empty(quick.match(*pair, mask_a=mask))
    mask[100:112, 200:212] = True
    assert_empty(quick.match(*pair, mask_b=mask))


def test_identical_images(quick, pair):
    matches = quick.match(pair[0], pair[0])
    assert len(matches) > 300 and np.abs(matches.points_a - matches.points_b).max() < 0.01
    assert np.allclose(matches.homography().matrix, np.eye(3), atol=0.01)
    assert matches.relative_pose(K, K) is None


@pytest.mark.parametrize("count", [0, 1, 4])
def test_too_few_points_give_no_model(count):
    a, b = noise(2, count, 2).astype(float)
    assert (
        geometry.homography(a, b, 2) is geometry.fundamental(a, b, 2) is geometry.relative_pose(a, b, K, K, 2) is None
    )


def test_points_on_one_line_give_no_model():
    a = np.linspace([10, 20], [300, 200], 50) + np.random.default_rng(0).normal(0, 0.1, (50, 2))
    b = a + [5, 9]
    assert (
        geometry.homography(a, b, 2) is geometry.fundamental(a, b, 2) is geometry.relative_pose(a, b, K, K, 2) is None
    )


def test_skewed_intrinsics():
    skewed, world = (
        K + [[0, 60, 0], [0, 0, 0], [0, 0, 0]],
        np.random.default_rng(0).uniform([-1, -1, 3], [1, 1, 6], (60, 3)),
    )
    a, b = world @ skewed.T, (world + [0.6, 0.8, 0]) @ K.T
    pose = geometry.relative_pose(a[:, :2] / a[:, 2:], b[:, :2] / b[:, 2:], skewed, torch.tensor(K)[None], 1)
    assert np.allclose(pose.rotation, np.eye(3), atol=1e-4) and np.allclose(pose.translation, [0.6, 0.8, 0], atol=1e-4)


def test_a_turned_file_matches_as_its_upright_pixels(quick, pair, tmp_path):
    tags = Image.Exif()
    tags[274] = 6
    Image.fromarray(np.rot90(pair[0])).save(tmp_path / "turned.jpg", exif=tags, quality=95)
    matches = quick.match(tmp_path / "turned.jpg", torch.tensor(pair[0]).permute(2, 0, 1) / 255)
    assert len(matches) > 300 and np.median(np.abs(matches.points_a - matches.points_b)) < 0.05


def test_swapping_the_images_swaps_the_matches(quick, pair, expected):
    swapped = quick.match(*pair[::-1])
    assert np.array_equal(swapped.points_b, expected.points_a) and np.array_equal(swapped.points_a, expected.points_b)
    assert np.array_equal(swapped.indices[:, ::-1], expected.indices)


def test_threads_get_the_same_matches(quick, pair, expected):
    with ThreadPoolExecutor(3) as pool:
        for matches in pool.map(lambda _: quick.match(*pair), range(3)):
            assert_same(matches, expected)


def test_a_callers_autocast_changes_nothing(quick, pair, expected):
    features = quick.extract(pair[0])
    with torch.autocast("cpu"):
        matches, keypoints = quick.match(*pair), features.keypoints
    assert_same(matches, expected)
    assert np.array_equal(keypoints, features.keypoints)


def test_a_callers_low_matmul_precision_keeps_the_accuracy(quick, pair):
    torch.set_float32_matmul_precision("medium")
    try:
        matches = quick.match(pair[0], pair[0][7:, 11:])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(matches) > 200 and np.percentile(np.abs(matches.points_a - matches.points_b - [11, 7]), 90) < 0.2


def test_features_describe_their_keypoints(quick, pair):
    features = quick.extract(pair[0])
    assert features.size == (371, 250) and (features.keypoints > 0).all() and (features.keypoints < features.size).all()
    assert (np.diff(features.scores) <= 0).all() and 0 <= features.scores[-1] < features.scores[0] <= 1
    assert np.allclose(np.linalg.norm(features.descriptors, axis=1), 1, atol=1e-4)


def test_features_of_another_preset_still_match(quick, pair):
    assert len(quick.match(s3match.Matcher("fast", "cpu").extract(pair[0]), pair[1])) > 50


@pytest.fixture
def extracted(monkeypatch):
    """The images that are extracted during a test."""
    calls, extract = [], s3match.matcher.extract
    monkeypatch.setattr(s3match.matcher, "extract", lambda *given: calls.extend(given[2]) or extract(*given))
    return calls


@pytest.mark.parametrize("through_file", [False, True])
def test_frames_that_refill_one_buffer_or_file(quick, pair, tmp_path, extracted, through_file):
    def frames():
        buffer = np.empty_like(pair[0][:, :320])
        for shift in 5, 20:
            buffer[:] = pair[0][:, shift : shift + 320]
            Image.fromarray(buffer).save(tmp_path / "frame.bmp")
            yield pair[0][:, :320], tmp_path / "frame.bmp" if through_file else buffer

    shifts = [np.median(m.points_a - m.points_b, 0)[0] for m in quick.match_many(frames())]
    assert np.allclose(shifts, [5, 20], atol=0.1) and len(extracted) == 3


def test_match_many_forgets_features_and_can_still_plot(quick, pair, expected, tmp_path, monkeypatch):
    def alive():
        return sum(type(item) is s3match.Features for item in gc.get_objects())

    def pairs():
        yield pair
        yield from ((np.full((9, size), 0), np.full((size, 9), 0)) for size in range(10, 14))
        counts.append(alive())

    monkeypatch.setattr(s3match.recent, "RECENT_BYTES", 0)
    gc.collect()
    counts = [alive()]
    results = quick.match_many(pairs())
    assert counts[1] <= counts[0] + 2 and alive() == counts[0] and len(results) == 5
    assert_same(results[0], expected)
    for name, matches in ("many.png", results[0]), ("one.png", expected), ("none.png", results[1]):
        matches.plot(tmp_path / name)
    many, one = (cv2.imread(str(tmp_path / name)).astype(int) for name in ("many.png", "one.png"))
    assert np.abs(many - one).mean() < 5 and one.std() > 40


GLOBAL_STATE = """
import sys, s3match
assert "torch" not in sys.modules and "cv2" not in sys.modules
import logging, random, signal, warnings, cv2, numpy as np, torch, PIL.Image

def state():
    return (
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), torch.is_grad_enabled(),
        torch.get_num_threads(), cv2.getNumThreads(), torch.get_float32_matmul_precision(), np.geterr(),
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic, torch.get_default_dtype(),
        logging.root.level, logging.root.handlers[:], signal.getsignal(signal.SIGTERM), PIL.Image.MAX_IMAGE_PIXELS,
    )

before = state()
assert len(s3match.match(*sys.argv[1:], preset="fast")) > 100
assert state() == before
assert not {"matplotlib", "pycolmap", "timm", "s3match.training"} & set(sys.modules)
"""


def test_importing_and_matching_change_no_global_state(assets):
    command = [sys.executable, "-W", "error", "-c", GLOBAL_STATE, assets / "a.jpg", assets / "b.jpg"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
