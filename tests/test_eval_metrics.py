"""The benchmark's geometry and figures, against planted answers."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from eval import hard, methods, metrics, speed
from eval.datasets import Pair, unrelated
from eval.peers import mutual_nearest
from eval.results import Matches
from eval.scenes import Photo
from eval.sets import SETS, expand
from eval.truth import Homography, Pose, Unrelated, pose_error
from eval.views import View, write_rgb

SIZE = (320, 240)
K = np.array([[300.0, 0, 159.5], [0, 300, 119.5], [0, 0, 1]])
seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def shift(x, y=0):
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def rigid(degrees, translation):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), translation
    return matrix


def project(points, K, pose):
    return cv2.projectPoints(points, cv2.Rodrigues(pose[:3, :3])[0], pose[:3, 3], K, None)[0].reshape(-1, 2)


def spot(centre, sigma=4):
    y, x = np.indices(SIZE[::-1])
    grey = 255 * np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))
    return np.dstack([grey.round().astype(np.uint8)] * 3)


def centroid(image):
    weights = np.clip(image[..., 0] - 0.2 * image.max(), 0, None)
    return np.array([(axis * weights).sum() for axis in np.indices(weights.shape)[::-1]]) / weights.sum()


def test_auc_counts_failures():
    assert metrics.auc([[0, 1.5], [3, np.inf]], 3) == pytest.approx(37.5)


def test_shares_use_the_median_over_seeds():
    assert SETS["rotation"].score([[1, 2, np.inf], [1, 4, 5], [3, 3, 3], [9, 9, 9]]) == 50
    assert SETS["false"].score([[15, 15, 0], [14, 14, 99], [0, 0, 0], [0, 0, 0]]) == 25


def test_homography_error_is_the_corner_displacement():
    points = np.random.default_rng(0).uniform(0, 240, (50, 2))
    truth = Homography(shift(10), SIZE, SIZE)
    assert truth.error(points, points + [13, 4], seed=0) == pytest.approx(5)
    assert truth.error(points[:5], points[:5] + [10, 0], seed=0) == np.inf


def test_overlap_error_ignores_what_is_out_of_view():
    points = np.random.default_rng(0).uniform(0, 240, (50, 2))
    truth = Homography(np.eye(3), SIZE, (101, 240), over_overlap=True)
    assert truth.error(points, points * [1.1, 1], seed=0) == pytest.approx(5)  # a tenth of x = 0, 10, ..., 100


def test_pose_error_is_the_larger_angle_and_ignores_sign_and_length():
    truth = rigid([0, 20, 0], [1, 0, 0])
    assert pose_error(rigid([0, 23, 0], 0)[:3, :3], np.array([-5.0, 0, 0]), truth) == pytest.approx(3)
    assert pose_error(truth[:3, :3], np.array([1.0, 1, 0]), truth) == pytest.approx(45)
    assert pose_error(truth[:3, :3], np.zeros(3), truth) == np.inf


@seeded
@given(st.integers(0, 1000))
def test_pose_is_recovered_among_outliers_and_residuals_are_sampson(seed):
    rng = np.random.default_rng(seed)
    a_to_b, K_b = rigid(rng.uniform(-15, 15, 3), [1, *rng.uniform(-0.5, 0.5, 2)]), shift(9, -5) @ K * [[1.3], [1], [1]]
    points = rng.uniform([-2, -2, 4], [2, 2, 8], (100, 3))
    a, b = project(points, K, np.eye(4)), project(points, K_b, a_to_b)
    fundamental = cv2.findFundamentalMat(a, b, cv2.FM_8POINT)[0]
    b[:20] = rng.uniform(0, 240, (20, 2))
    truth = Pose(K, K_b, a_to_b, SIZE)
    squared = [cv2.sampsonDistance(np.append(p, 1), np.append(q, 1), fundamental) for p, q in zip(a, b, strict=True)]
    assert truth.residuals(a, b) == pytest.approx(np.sqrt(squared), abs=0.01)
    assert truth.error(a, b, seed=0) < 0.3
    assert Unrelated().error(a, b, seed=0) >= 80


def test_pose_overlap_is_the_rows_that_a_sideways_camera_shares():
    truth = Pose(K, K, rigid([0, 0, 0], [1, 0, 0]), (320, 100))
    assert truth.overlaps(np.array([[5.0, 90], [5, 110]])).tolist() == [True, False]


@seeded
@given(st.sampled_from([0, 45, 90, 135, 180, 270]), st.sampled_from([1, 2, 3]), st.floats(40, 200), st.floats(40, 200))
def test_turns_and_shrinks_are_undone_without_bias(tmp_path_factory, degrees, shrink, x, y):
    path = tmp_path_factory.mktemp("view") / "spot.png"
    write_rgb(path, spot((x, y)))
    view = View(path, SIZE, degrees, shrink)
    assert view.restore(centroid(view.pixels())[None])[0] == pytest.approx([x, y], abs=0.1)


def test_a_quarter_turn_loses_no_pixel(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (7, 10, 3), np.uint8)
    write_rgb(tmp_path / "a.png", image)
    assert np.array_equal(View(tmp_path / "a.png", (10, 7), 90).pixels(), np.rot90(image))


def test_record_of_a_worked_example():
    view = View(Path("unused"), (160, 160))
    pair = Pair("pair", "kind", view, view, Homography(shift(80), view.size, view.size))
    a = np.array([[5.0, 5], [6, 6], [25, 5], [45, 5]])
    b = a + [80, 0] + [[0, 0], [0, 2], [0, 0], [0, 30]]
    outside = np.array([[150.0, 150]])
    record = metrics.measure(
        pair, Matches(a, b, np.array([1, 0.95, 0.5, 0.55]), "x"), (np.vstack([a, outside]), b), 2, 3
    )
    assert (record.matches, record.correct, record.errors) == (4, 3, [np.inf, np.inf])
    assert record.coverage == 2 / 128
    assert record.accuracies == [0.5, 0.75, 0.75]
    assert record.repeatability == 0.75
    assert record.matches_by_score == [0, 0, 0, 0, 0, 2, 0, 0, 0, 2]
    assert record.correct_by_score == [0, 0, 0, 0, 0, 1, 0, 0, 0, 2]


def test_unrelated_pairs_are_distinct_and_cross_places():
    places = {place: [View(Path(place, f"{n}.jpg"), SIZE) for n in range(6)] for place in "xyz"}
    pairs = unrelated(places, 50)
    assert len({frozenset((pair.a, pair.b)) for pair in pairs}) == 50
    assert all(pair.a.path.parent != pair.b.path.parent for pair in pairs)
    assert pairs == unrelated(places, 50)


def test_mutual_nearest_agrees_with_opencv():
    rng = np.random.default_rng(0)
    a, b = (torch.nn.functional.normalize(torch.tensor(rng.normal(size=(n, 8))).float()) for n in (60, 80))
    mutual = {(m.queryIdx, m.trainIdx) for m in cv2.BFMatcher(crossCheck=True).match(a.numpy(), b.numpy())}
    two_best = cv2.BFMatcher().knnMatch(a.numpy(), b.numpy(), 2)
    distinct = {(m.queryIdx, m.trainIdx) for m, second in two_best if m.distance < 0.9 * second.distance}
    assert set(map(tuple, mutual_nearest(a, b, None)[0].tolist())) == mutual
    assert set(map(tuple, mutual_nearest(a, b, 0.9)[0].tolist())) == mutual & distinct != mutual


@pytest.mark.parametrize("edit", [hard.zoom, hard.tilt, hard.crop_apart, hard.blur])
@pytest.mark.parametrize("strength", [0, 1])
def test_hard_edits_keep_the_cameras_true(edit, strength):
    rng = np.random.default_rng(0)
    target = np.array([[0.1, 0.05, 5]])
    offsets = rng.uniform(-1.9, 1.9, (200, 3)) * [1, 0.7, 0.1]
    cloud = target + np.vstack([offsets, -offsets])
    poses = np.eye(4), rigid([0, 10, 0], [-0.9, 0, 0.1])
    photos = [Photo("p", spot(project(target, K, pose)[0], 2), K, pose, cloud) for pose in poses]
    edited = edit(*photos, strength, rng)
    assert not np.array_equal(edited[1].image, photos[1].image)
    for photo in edited:
        assert centroid(photo.image) == pytest.approx(project(target, photo.K, photo.world_to_camera)[0], abs=0.2)


def test_depth_hides_points_behind_a_wall():
    photo = Photo("p", spot((0, 0)), K, np.eye(4), np.zeros((0, 3)), np.full(SIZE[::-1], 2.0))
    assert photo.project(np.array([[0, 0, 2.0], [0, 0, 4], [9, 0, 2], [0, 0, -2]]))[1].tolist() == [1, 0, 0, 0]


def test_method_names():
    name = "fast:solver=spectral,scales=(1.0,0.5),refine=False,weights=/tmp/a b.safetensors"
    wanted = {"solver": "spectral", "scales": (1.0, 0.5), "refine": False, "weights": "/tmp/a b.safetensors"}
    assert methods.parse(name) == ("fast", wanted)
    assert expand(["hard", "suite"]) == ["planar", "tourism", "wide", "indoor", "hard"]


@pytest.mark.parametrize("name", ["surf", "sift:refine=False", "fast:refine"])
def test_bad_method_names_are_refused(name):
    with pytest.raises(ValueError, match=name[:4]):
        methods.parse(name)


def test_speed_leaves_out_the_first_call(tmp_path):
    write_rgb(tmp_path / "a.png", spot((0, 0)))
    view, now = View.stored(tmp_path / "a.png"), [0.0]

    class Costly:
        def __init__(self, *seconds):
            self.seconds = iter(seconds)

        def match_images(self, a, b):
            now[0] += next(self.seconds)

    loaded = {"xfeat": Costly(99, 1, 3), "fast": Costly(99, 0.5, 0.5)}
    times = speed.time_in_turn(loaded, [Pair("p", "k", view, view, Unrelated())] * 2, lambda: now[0])
    assert times == {"xfeat": [1000, 3000], "fast": [500, 500]}
    assert speed.speed_table(times).splitlines()[-1].split("|")[-2].strip() == "0.250"
