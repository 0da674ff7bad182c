"""The matcher against known warps and true disparity."""

import pickle

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import s3match
from s3match.weights import load_weights, save_weights

TILTED = np.array([[0.93, 0.08, 12.3], [-0.06, 0.97, 20.7], [-6e-5, 8e-5, 1]])


def mapped(homography, points):
    return cv2.perspectiveTransform(np.asarray(points, float)[None], homography)[0]


def errors(matches, homography):
    return mapped(homography, matches.points_a) - matches.points_b


def about_centre(image, linear, size):
    affine = np.eye(3)
    affine[:2] = np.column_stack([linear, np.divide(size, 2) - linear @ np.divide(image.shape[1::-1], 2)])
    return affine


def warped(image, homography, size):
    return cv2.warpPerspective(image, homography, size, flags=cv2.INTER_LANCZOS4)


def stereo_errors(matches, assets):
    x, y = matches.points_a.round().astype(int).T
    disparity = cv2.imread(str(assets / "disparity.png"), cv2.IMREAD_UNCHANGED)[y, x] / 16
    truth = matches.points_a - np.column_stack([disparity, 0 * disparity])
    return np.linalg.norm(truth - matches.points_b, axis=1)[disparity > 0]


@pytest.mark.parametrize("size", [(301, 203), (741, 499), (1853, 1251), (3707, 2503)])
def test_a_warp_is_recovered_without_bias_at_odd_sizes(matcher, photos, size):
    a = cv2.resize(photos["a"], size, interpolation=cv2.INTER_CUBIC)
    zoom = np.diag([size[0] / 741, size[0] / 741, 1])
    # A half turn doubles any half-pixel offset, where a mild warp would cancel it.
    homography = about_centre(a, -np.eye(2), size) @ zoom @ TILTED @ np.linalg.inv(zoom)
    matches = matcher.match(a, warped(a, homography, size))
    assert len(matches) > 300
    assert np.abs(np.median(errors(matches, homography), 0)).max() < 0.05
    corners = [(0, 0), (size[0], 0), (0, size[1]), size]
    assert (
        np.linalg.norm(mapped(matches.homography().matrix, corners) - mapped(homography, corners), axis=1).mean() < 0.3
    )


def test_different_resolutions_share_one_pixel_convention(matcher, photos):
    a = photos["a"][:498, :741]
    matches = matcher.match(a, cv2.resize(a, (247, 166), interpolation=cv2.INTER_AREA))
    assert np.abs(np.median((matches.points_a - 1) / 3 - matches.points_b, 0)).max() < 0.03


@pytest.mark.parametrize(
    ("degrees", "zoom", "stretch"), [(45, 1, 1), (90, 1, 1), (200, 1, 1), (0, 3.5, 1), (135, 2.5, 1), (0, 1, 0.3)]
)
def test_turns_zooms_and_tilts(matcher, photos, degrees, zoom, stretch):
    linear = cv2.getRotationMatrix2D((0, 0), degrees, zoom)[:, :2] @ np.diag([stretch, 1])
    homography = about_centre(photos["a"], linear, (640, 480))
    matches = matcher.match(photos["a"], warped(photos["a"], homography, (640, 480)))
    assert len(matches) > 50
    assert np.mean(np.linalg.norm(errors(matches, homography), axis=1) < 2) > 0.9


@pytest.mark.parametrize(
    ("preset", "solver"),
    [("fast", "auto"), ("accurate", "auto"), ("balanced", "scgm"), ("balanced", "spectral"), ("balanced", "nearest")],
)
def test_a_real_pair_agrees_with_its_true_disparity(assets, preset, solver):
    matches = s3match.match(assets / "a.jpg", assets / "b.jpg", preset=preset, solver=solver)
    distances = stereo_errors(matches, assets)
    assert matches.solver == ("scgm" if solver == "auto" else solver)
    assert len(matches) > 300 and np.median(distances) < 0.6 and np.mean(distances < 3) > 0.75
    assert all(len(set(column)) == len(matches) for column in matches.indices.T)
    assert np.all(np.diff(matches.scores) <= 0) and 0 < matches.scores[-1] <= matches.scores[0] <= 1


def test_scores_say_how_often_matches_are_right_and_unlikely_ones_are_left_out(matcher, photos):
    homography = TILTED @ about_centre(photos["a"], np.diag([0.6, 0.9]), (741, 500))
    blurred = cv2.GaussianBlur(warped(photos["a"], homography, (741, 500)), (0, 0), 4)
    every = s3match.Matcher(device="cpu", min_score=0).match(photos["a"], blurred)
    right = np.linalg.norm(errors(every, homography), axis=1) < 3
    sure, unlikely = every.scores > 0.9, every.scores < 0.5
    assert abs(right[sure].mean() - every.scores[sure].mean()) < 0.05
    assert unlikely.sum() > 10 and right[unlikely].mean() < right[sure].mean() - 0.25
    assert np.array_equal(matcher.match(photos["a"], blurred).indices, every.indices[~unlikely])


@pytest.mark.parametrize(
    ("name", "pitch", "degrees", "precision"), [("a", 17, 75, 0.82), ("a", 22, 47, 0.82), ("coffee", 23, 43, 0.6)]
)
def test_a_floor_is_matched_from_two_sides(matcher, photos, name, pitch, degrees, precision):
    """The cup is mostly smooth rims, along which points still slide by a few px."""

    def camera(degrees):
        """From the floor's px to the view of a camera that looks down on its centre."""
        turn = about_centre(photos[name], cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2], (0, 0))
        pose = np.array([[1, 0, 0], [0, np.sin(np.radians(pitch)), 0], [0, -np.cos(np.radians(pitch)), 900]])
        return np.array([[700, 0, 320], [0, 700, 240], [0, 0, 1]]) @ pose @ turn

    first, second = camera(0), camera(degrees)
    matches = matcher.match(*(warped(photos[name], view, (640, 480)) for view in (first, second)))
    right = np.linalg.norm(errors(matches, second @ np.linalg.inv(first)), axis=1) < 2
    assert right.sum() > 250 and right.mean() > precision


def test_the_nearest_solver_gives_the_mutual_neighbours_of_the_descriptors(photos):
    matcher = s3match.Matcher(device="cpu", max_keypoints=500, attention=False)
    a, b = matcher.extract(photos["a"]), matcher.extract(photos["b"])
    products = a.descriptors @ b.descriptors.T
    mutual = set(map(tuple, np.argwhere((products == products.max(0)) & (products == products.max(1)[:, None]))))
    found = set(map(tuple, matcher.match(a, b, solver="nearest").indices))
    assert len(mutual) > 200 and len(found ^ mutual) < 0.03 * len(mutual)


def test_indices_name_the_keypoints_that_points_refine(matcher, photos):
    a, b = matcher.extract(photos["a"]), matcher.extract(photos["b"])
    matches = matcher.match(a, b)
    assert np.abs(a.keypoints[matches.indices[:, 0]] - matches.points_a).max() < 4
    assert np.abs(b.keypoints[matches.indices[:, 1]] - matches.points_b).max() < 4


@pytest.mark.parametrize("solver", ["auto", "spectral"])
@pytest.mark.parametrize("names", [("a", "coffee"), ("astronaut", "b")])
def test_different_scenes_give_nothing(matcher, photos, names, solver):
    matches = matcher.match(*(photos[name] for name in names), solver=solver)
    assert matches.points_a.shape == matches.indices.shape == (0, 2)
    assert matches.homography() is matches.fundamental() is matches.relative_pose(np.eye(3), np.eye(3)) is None


def tiles(side, angle, seed):
    rng, (y, x) = np.random.default_rng(seed), np.indices((480, 640)) / side
    u, v = np.cos(angle) * x + np.sin(angle) * y + rng.random(), np.cos(angle) * y - np.sin(angle) * x + rng.random()
    grey = cv2.GaussianBlur(50.0 + 150 * ((u % 1 > 0.1) & (v % 1 > 0.1)), (0, 0), 0.8) + rng.normal(0, 3, x.shape)
    return grey.astype(np.uint8)


@pytest.mark.parametrize(("side", "angle"), [(40, 0), (46, 0.1)])
def test_plain_tiles_give_nothing(matcher, side, angle):
    assert len(matcher.match(tiles(40, 0, 0), tiles(side, angle, 1))) == 0


def test_a_picture_on_tiles_is_matched(matcher, photos):
    a, b, face = tiles(40, 0, 0), tiles(40, 0, 1), photos["astronaut"][20:220, 130:330, 1]
    a[100:300, 100:300], b[180:380, 300:500] = face, face
    matches = matcher.match(a, b)
    assert (np.linalg.norm(matches.points_b - matches.points_a - [200, 80], axis=1) < 1).sum() > 60


def test_a_moving_object_keeps_its_matches(matcher, photos):
    a, b, face = photos["a"].copy(), photos["b"].copy(), photos["astronaut"][20:220, 130:330]
    a[20:220, 20:220], b[270:470, 480:680] = face, face
    matches = matcher.match(a, b)
    on_face = np.linalg.norm(matches.points_b - matches.points_a - [460, 250], axis=1) < 1
    assert on_face.sum() > 60 and (~on_face).sum() > 500


def test_masks_hold_for_both_images(matcher, photos):
    y, x = np.indices(photos["a"].shape[:2])
    matches = matcher.match(photos["a"], photos["b"], mask_a=x < 400, mask_b=(y > 200) * 255)
    assert len(matches) > 200 and matches.points_a[:, 0].max() < 399.5 and matches.points_b[:, 1].min() > 200.5


@pytest.mark.parametrize("scgm", ["absent", "useless"])
def test_the_spectral_solver_answers_when_scgm_cannot(photos, assets, tmp_path, scgm):
    network, useless, _ = load_weights()
    for classifier in useless.classifiers:
        classifier[-1].bias.data -= 100
    save_weights(tmp_path / "w.safetensors", network, useless if scgm == "useless" else None)
    matches = s3match.Matcher(weights=tmp_path / "w.safetensors").match(photos["a"], photos["b"])
    assert matches.solver == "spectral" and np.mean(stereo_errors(matches, assets) < 3) > 0.8


def shared_share(first, second):
    first, second = ({tuple(row) for row in (m.points_a / 3).round()} for m in (first, second))
    return len(first & second) / max(len(first), len(second))


def test_no_tensor_is_made_without_a_device(matcher, photos):
    turned = np.rot90(photos["b"])
    expected = matcher.match(photos["a"], turned)
    with torch.device("meta"):
        matches = matcher.match(photos["a"], turned, mask_a=np.ones((500, 741)))
        assert len(matcher.match(photos["a"], photos["b"], solver="spectral")) > 500
    assert np.array_equal(matches.indices, expected.indices)


@pytest.mark.parametrize("solver", ["auto", "spectral", "nearest"])
def test_a_program_that_defaults_to_float64_gets_the_same_matches(matcher, photos, solver):
    pair = photos["a"], np.rot90(photos["b"]) if solver == "auto" else photos["b"]
    torch.set_default_dtype(torch.float64)
    try:
        matches = s3match.Matcher(device="cpu").match(*pair, solver=solver)
    finally:
        torch.set_default_dtype(torch.float32)
    assert matches.scores.dtype == np.float32 and shared_share(matches, matcher.match(*pair, solver=solver)) > 0.95


def test_a_program_that_lowers_matmul_precision_still_gets_precise_matches(matcher, photos, assets):
    torch.set_float32_matmul_precision("medium")
    try:
        matches = matcher.match(photos["a"], photos["b"])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(matches) > 1000 and np.median(stereo_errors(matches, assets)) < 0.4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("turns", [0, 1])
def test_cuda_agrees_with_the_cpu(matcher, photos, turns):
    pair = photos["a"], np.rot90(photos["b"], turns)
    assert shared_share(s3match.Matcher(device="cuda").match(*pair), matcher.match(*pair)) > 0.75


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("preset", ["fast", "accurate"])
def test_a_batch_on_cuda_agrees_with_the_cpu(photos, preset):
    cpu, cuda = (s3match.Matcher(preset, device) for device in ("cpu", "cuda"))
    pairs = [(photos["a"], photos["b"]), (cpu.extract(photos["b"]), photos["a"][100:400, 150:550])]
    for batched, alone in zip(cuda.match_many(pairs), cpu.match_many(pairs), strict=True):
        assert shared_share(batched, alone) > 0.65


def test_attention_suppresses_keypoints_outside_the_common_view(matcher, photos):
    a = matcher.extract(photos["a"])
    change = matcher.attended_scores(a, photos["b"][:, :330])[0] / a.scores
    assert change[a.keypoints[:, 0] < 300].mean() > 1.5 * change[a.keypoints[:, 0] > 450].mean()


def test_a_floor_that_turns_is_found_beside_the_wall(matcher, photos):
    wall, floor = photos["coffee"][60:260, 200:440], photos["a"][100:400, 150:550]
    turn = about_centre(floor, cv2.getRotationMatrix2D((0, 0), 65, 1)[:, :2], (400, 300))
    a, b = np.full((2, 500, 640, 3), 128, np.uint8)
    a[:200, :240] = b[:200, :240] = wall
    a[200:, 240:], b[200:, 240:] = floor, warped(floor, turn, (400, 300))
    matches = matcher.match(a, b)
    on_floor = np.linalg.norm(mapped(turn, matches.points_a - [240, 200]) + [240, 200] - matches.points_b, axis=1) < 2
    assert on_floor.sum() > 50 and (np.linalg.norm(matches.points_a - matches.points_b, axis=1) < 1).sum() > 50


def test_a_foreshortened_wall_gains_from_an_alignment_of_its_own(photos):
    a = photos["a"]
    b = np.hstack([a[:, :450], cv2.resize(a[:, 450:], (120, 500), interpolation=cv2.INTER_AREA)])
    counts = []
    for facets in 0, 1:
        matches = s3match.Matcher(device="cpu", facets=facets).match(a, b)
        truth = (matches.points_a - [449.5, 0]) * [120 / 291, 1] + [449.5, 0]
        counts.append(((np.linalg.norm(truth - matches.points_b, axis=1) < 1) & (truth[:, 0] > 460)).sum())
    assert counts[1] > 1.15 * counts[0] > 100


def test_a_matcher_can_be_sent_to_another_process(photos):
    matcher = s3match.Matcher("fast", "cpu", max_keypoints=500)
    copy = pickle.loads(pickle.dumps(matcher))
    assert np.array_equal(copy.extract(photos["a"]).descriptors, matcher.extract(photos["a"]).descriptors)


def test_integer_features_agree_with_float_ones(matcher, photos):
    quick, exact = matcher.extract(photos["a"]), s3match.Matcher(device="cpu", int8=False).extract(photos["a"])
    distance, index = KDTree(exact.keypoints).query(quick.keypoints)
    same = distance < 0.3
    assert same.mean() > 0.8 and (quick.descriptors * exact.descriptors[index]).sum(1)[same].mean() > 0.99


@pytest.mark.parametrize("count", [100, 1003])
def test_any_number_of_keypoints(photos, count):
    matcher = s3match.Matcher(device="cpu", max_keypoints=count)
    assert len(matcher.extract(photos["a"])) == count and len(matcher.match(photos["a"], photos["b"])) > count / 4
