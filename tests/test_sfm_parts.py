"""Tracks, cameras and the user's text files, against planted answers."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from s3match.sfm import tracks
from s3match.sfm.cameras import calibrate
from s3match.sfm.lists import read_intrinsics, read_pairs
from s3match.sfm.options import Options
from s3match.sfm.photos import Photo, Skipped, find_photos

NAMES = ["a.jpg", "b c.jpg", "sub/é, 1.jpg"]


def photo(name="a.jpg", size=(640, 480), orientation=1):
    return Photo(name, Path(name), None, name, size, orientation, ())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(2, 6))
def test_no_track_has_two_keypoints_in_one_photo(seed, count):
    rng = np.random.default_rng(seed)
    pairs = list(combinations(range(count), 2))
    matches = {pair: np.column_stack([rng.permutation(8)[:5] for _ in pair]) for pair in pairs}
    labels, kept = tracks.join_tracks([8] * count, matches)
    assert all(len(set(own)) == 8 for own in labels)
    for (a, b), indices in matches.items():
        ends = labels[a][indices[:, 0]], labels[b][indices[:, 1]]
        assert (kept[a, b] == np.equal(*ends)).all()
        for one, other in np.column_stack(ends)[~kept[a, b]]:
            assert any(one in own and other in own for own in labels)


@pytest.mark.parametrize("block", [100, 10**6])
def test_refinement_makes_noisy_keypoints_agree_despite_wrong_offsets(block, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK", block)
    rng = np.random.default_rng(0)
    maps = np.eye(2) + rng.normal(0, 0.2, (5, 2, 2))
    noise = rng.normal(0, 0.8, (5, 200, 2))
    keypoints, links = rng.uniform(0, 400, (200, 2)) @ maps.mT + noise, {}
    for a, b in combinations(range(5), 2):
        refined = keypoints[a] @ (maps[b] @ np.linalg.inv(maps[a])).T
        linear, shifts = tracks.local_maps(keypoints[a], refined), refined - keypoints[b]
        shifts[rng.random(200) < 0.03] += 2
        links[a, b] = tracks.Link(np.arange(200)[:, None].repeat(2, 1), np.ones(200), linear, shifts, 200)
    scene = tracks.build_scene([photo()] * 5, list(keypoints), links)
    assert np.percentile((scene.keypoints @ np.linalg.inv(maps).mT).std(0), 90) < 0.05
    assert abs(scene.keypoints - keypoints).max() < 4


@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_known_intrinsics_turn_with_the_stored_pixels(orientation, quarters):
    numbers, rays = (500.0, 520.0, 300.0, 250.0, 0.1, -0.02, 0.01, -0.03), np.array([[0.3, -0.2, 1], [-0.4, 0.1, 1]])
    K = np.array([[500.0, 0, 300], [0, 520, 250], [0, 0, 1]])
    upright = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), K, np.array(numbers[4:]))[0][:, 0]
    turned = photo(size=(480, 640) if quarters % 2 else (640, 480), orientation=orientation)
    camera = calibrate([turned], {"a.jpg": numbers}, Options(), guess=True).cameras[0]
    turn = np.linalg.matrix_power([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], quarters)
    assert np.allclose(camera.img_from_cam(rays @ turn.T), turned.to_frame(upright) + 0.5)


def test_exif_tells_which_photos_of_one_size_share_a_camera(tmp_path):
    for number, millimetres in enumerate([28, 28, 50, None, None]):
        exif = Image.Exif()
        if millimetres:
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = millimetres
        Image.new("L", (360, 240), 20 * number).save(tmp_path / f"{number}.jpg", exif=exif)
    photos = find_photos(tmp_path, None, [], Skipped())
    unreadable = replace(photos[0], path=tmp_path / "gone.jpg")
    assert not calibrate([unreadable], {}, Options(), guess=False).cameras[0].has_prior_focal_length

    def cameras(**options):
        return calibrate(photos, {}, Options(**options), guess=False).cameras

    assert [camera.camera_id for camera in cameras()] == [1, 1, 2, 3, 4]
    assert [camera.camera_id for camera in cameras(pairs="sequential")] == [1, 1, 2, 3, 3]
    assert [camera.camera_id for camera in cameras(cameras="single")] == [1] * 5
    assert [camera.focal_length for camera in cameras()[1:3]] == pytest.approx([280, 500], rel=0.04)


def test_a_circle_of_links_and_odd_files_are_survived(tmp_path):
    for number in range(2):
        Image.new("L", (8, 8), number).save(tmp_path / f"{number}.png")
    (tmp_path / "circle").symlink_to(tmp_path)
    (tmp_path / "broken.jpg").symlink_to(tmp_path / "broken.jpg")
    (tmp_path / "._0.png").touch()
    (tmp_path / "caf\udce9.png").touch()
    skipped = Skipped()
    assert [found.name for found in find_photos(tmp_path, None, [], skipped)] == ["0.png", "1.png"]
    assert list(skipped) == ["._0.png", "broken.jpg", "caf\\udce9.png"]


@pytest.mark.parametrize(
    "text",
    [
        "b c.jpg sub/é, 1.jpg",
        '\ufeff# pairs\r\n\r\n"b c.jpg","sub/é, 1.jpg"\r\n,\r\n',
        "./b c.jpg\tsub\\e\u0301, 1.jpg\t0.5 ",
        "b c.jpg; sub/é, 1.jpg;",
    ],
)
def test_pair_lists_as_people_write_them(tmp_path, text):
    (tmp_path / "pairs.txt").write_text(text, "utf-8")
    assert read_pairs(tmp_path / "pairs.txt", NAMES) == [("b c.jpg", "sub/é, 1.jpg")]


@pytest.mark.parametrize(
    "text", ["500 0 320\n0 510 240\n0 0 1", "500,510,320,240", "* 1 1 1 1\n*.jpg;5e2;510.;320;240", "* 500 510 320 240"]
)
def test_intrinsics_as_people_write_them(tmp_path, text):
    (tmp_path / "K.txt").write_text(text)
    assert read_intrinsics(tmp_path / "K.txt", NAMES) == dict.fromkeys(NAMES, (500, 510, 320, 240))


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_pairs, "a.jpg b c.jpg\na.jpg d.jpg", "line 2.*d.jpg"),
        (read_pairs, "", "no pairs"),
        (read_intrinsics, "d.jpg 500 500 320 240", "line 1.*names no image"),
        (read_intrinsics, "a.jpg 500 500 320", "found 3"),
        (read_intrinsics, "a.jpg -500 500 320 240", "focal lengths"),
        (read_intrinsics, "a.jpg;500,5;500,5;320,5;240,5", "comma"),
        (read_intrinsics, "500,400 500,400 320,5 240,5", "comma"),
    ],
)
def test_faulty_lists_name_the_line_and_the_cause(tmp_path, read, text, cause):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "list.txt", NAMES)


@pytest.mark.parametrize("option", [{"pairs": "all"}, {"neighbours": 0}, {"cameras": "one"}, {"camera_model": "X"}])
def test_unknown_options_are_refused(option):
    with pytest.raises(ValueError, match=str(*option.values())):
        Options(**option)
