"""Reconstructions of a rendered room, checked against its true cameras."""

import shutil

import numpy as np
import pycolmap
import pytest
from PIL import Image
from test_sfm_scene import FLAGS, FOCAL, QUICK, SIZE, K, colmap, pose, render, save, save_room

import s3match
from eval.sfm_metrics import pose_errors
from s3match.cli import main

HOSTILE = '<img src=x onerror="document.title=1"> & <!--<script>.jpg'


def worst_error(model, views):
    """In degrees, over all pairs of `views`, which are by name."""
    return max(pose_errors(model, {name: pose(view) for name, view in views.items()}))


def focal(model, name):
    return model.find_image_with_name(name).camera.mean_focal_length()


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    """Five good views, a blank one with a hostile name, and four files that are of no use."""
    images, out = save_room(tmp_path_factory.mktemp("images")), tmp_path_factory.mktemp("out")
    Image.new("RGB", (90, 60), "grey").save(images / HOSTILE)
    (images / "<b>notes.txt").write_text("not a photo")
    (images / "cut.jpg").write_bytes((images / "0.jpg").read_bytes()[:9000])
    (images / "empty.png").touch()
    shutil.copy(images / "1.jpg", images / "copy.jpg")
    return images, out, s3match.reconstruct(images, out, undistort=True, **QUICK)


VIEWS = {f"{view}.jpg": view for view in range(5)}


def test_poses_and_the_shared_focal_length_are_right(room):
    _, out, _ = room
    model = pycolmap.Reconstruction(out / "sparse" / "0")
    assert worst_error(model, VIEWS) < 0.5
    assert model.num_cameras() == 1
    assert focal(model, "0.jpg") == pytest.approx(FOCAL, rel=0.01)
    assert model.compute_mean_reprojection_error() < 0.3
    for point in model.points3D.values():
        assert len({seen.image_id for seen in point.track.elements}) == point.track.length()


def test_the_model_agrees_with_the_database(room, tmp_path):
    _, out, result = room
    with pycolmap.Database.open(shutil.copy(out / "database.db", tmp_path)) as database:
        for image in result.models[0].images.values():
            stored = database.read_image(image.image_id)
            assert (stored.name, stored.camera_id) == (image.name, image.camera_id)
            assert np.allclose(database.read_keypoints(image.image_id), [point.xy for point in image.points2D])


def test_each_file_left_out_has_its_reason(room):
    result = room[2]
    reasons = {"<b>notes.txt": "not named", "cut.jpg": "truncated", "empty.png": "empty", "copy.jpg": "copy of 1.jpg"}
    assert result.skipped.keys() == reasons.keys()
    assert all(reason in result.skipped[name] for name, reason in reasons.items())
    assert list(result.unregistered) == [HOSTILE]
    assert "blank" in result.unregistered[HOSTILE]


def test_the_cloud_has_the_points_and_the_photos_colours(room):
    _, out, result = room
    cloud, model = pycolmap.Reconstruction(), result.models[0]
    cloud.import_PLY(out / "points.ply")
    assert cloud.num_points3D() == model.num_points3D()
    assert np.allclose(*(np.mean([p.xyz for p in m.points3D.values()], 0) for m in (cloud, model)), atol=1e-4)
    seen = model.find_image_with_name("2.jpg").get_observation_points2D()
    truth = np.array([render(2)[0][int(point.xy[1]), int(point.xy[0])] for point in seen], int)
    assert np.median(abs(truth - [model.point3D(point.point3D_id).color for point in seen])) < 25


def check_undistorted(folder, count):
    """The pinhole model fits its points, and its images show the points' colours."""
    assert pycolmap.Reconstruction(folder / "sparse").num_reg_images() == count
    model = pycolmap.Reconstruction(folder / "sparse" / "0")
    model.update_point_3d_errors()
    assert model.compute_mean_reprojection_error() < 0.5
    for image in model.images.values():
        pixels, camera = np.array(Image.open(folder / "images" / image.name), int), image.camera
        assert (camera.model_name, camera.height, camera.width) == ("PINHOLE", *pixels.shape[:2])
        seen = image.get_observation_points2D()
        x, y = np.int64([point.xy for point in seen]).clip(0, (camera.width - 1, camera.height - 1)).T
        assert np.median(abs(pixels[y, x] - [model.point3D(point.point3D_id).color for point in seen])) < 25


def test_undistorted_images_fit_their_pinhole_model(room):
    check_undistorted(room[1] / "undistorted", 5)


@pytest.mark.parametrize("mapper", ["incremental", "global"])
def test_known_intrinsics_stay_fixed(room, tmp_path, mapper):
    shutil.copytree(room[1], tmp_path / "out")
    np.savetxt(tmp_path / "K.txt", K)
    images = save_room(tmp_path / "images")
    result = s3match.reconstruct(images, tmp_path / "out", mapper=mapper, intrinsics=tmp_path / "K.txt", **QUICK)
    assert result.extracted == 0
    assert [list(camera.params) for camera in result.models[0].cameras.values()] == [[FOCAL, FOCAL, 200, 150]]
    assert worst_error(result.models[0], VIEWS) < 0.5


def test_mixed_orientations_sizes_and_names_give_the_true_cameras(tmp_path):
    files = {
        "a b.jpg": (1, 1),
        "ü/写真.jpg": (6, 1),
        "c.png": (3, 1),
        "d.jpg": (8, 1.5),
        "e.webp": (2, 1),
        "f.jpg": (1, 1),
    }
    for view, (name, (orientation, scale)) in enumerate(files.items()):
        save(tmp_path / "images" / name, view, orientation=orientation, scale=scale)
    model = s3match.reconstruct(tmp_path / "images", tmp_path / "out", undistort=True, **QUICK).models[0]
    first = model.find_image_with_name("a b.jpg").cam_from_world()
    for view, (name, (orientation, scale)) in enumerate(files.items()):
        # A stored frame is the upright one, turned about the optical axis.
        quarters = np.linalg.matrix_power([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], {6: 1, 3: 2, 8: 3}.get(orientation, 0))
        truth = quarters @ (pose(view) @ np.linalg.inv(pose(0)))[:3, :3]
        found = (model.find_image_with_name(name).cam_from_world() * first.inverse()).rotation.matrix()
        assert abs(found - truth).max() < 0.01
        assert focal(model, name) == pytest.approx(scale * FOCAL, rel=0.02)
    check_undistorted(tmp_path / "out" / "undistorted", 6)


def test_a_zoomed_photo_of_the_same_size_gets_its_own_camera(room, tmp_path):
    shutil.copytree(room[1], tmp_path / "out")
    save(save_room(tmp_path / "images") / "zoom.jpg", 5, zoom=1.25)
    model = s3match.reconstruct(tmp_path / "images", tmp_path / "out", **QUICK).models[0]
    assert model.num_cameras() == 2
    assert [focal(model, "0.jpg"), focal(model, "zoom.jpg")] == pytest.approx([FOCAL, 1.25 * FOCAL], rel=0.02)


def test_two_rooms_give_two_models_largest_first(tmp_path):
    save_room(tmp_path / "a", range(3), room=1)
    save_room(tmp_path / "b")
    main(["reconstruct", str(tmp_path), str(tmp_path / "out"), *FLAGS])
    models = [pycolmap.Reconstruction(path) for path in sorted((tmp_path / "out" / "sparse").iterdir())]
    assert [[image.name[0] for image in model.images.values()] for model in models] == [["b"] * 5, ["a"] * 3]


def test_two_photos_give_a_model_that_keeps_out_of_their_masks(tmp_path):
    mask = np.full(SIZE[::-1], 255, np.uint8)
    mask[:, :100] = 0
    images = save_room(tmp_path / "images", [1, 4])
    (images / "masks").mkdir()
    Image.fromarray(mask).save(images / "masks" / "1.jpg.png")
    model = s3match.reconstruct(images, tmp_path / "out", masks=images / "masks", **QUICK).models[0]
    masked, whole = (min(p.xy[0] for p in model.find_image_with_name(n).points2D) for n in ("1.jpg", "4.jpg"))
    assert model.num_points3D() > 50
    assert whole < 50 < 97 < masked


def test_photos_only_three_degrees_apart_give_a_model(tmp_path):
    views = 0, 0.4, 0.44
    model = s3match.reconstruct(save_room(tmp_path / "images", views), tmp_path / "out", **QUICK).models[0]
    assert worst_error(model, {f"{view}.jpg": view for view in views}) < 2


@pytest.mark.parametrize(
    ("photos", "cause"),
    [
        ([], "no usable images"),
        ([(0, 0, 1.0)], "only one usable image"),
        ([(0, 0, 1.0), (3, 1, 1.0)], "do not overlap"),
        ([(2, 0, 1.0), (2, 0, 1.05)], "no parallax"),
        ([(2, 0, 1.0), (2, 0, 1.15), (2, 0, 1.3)], "no parallax"),
    ],
)
def test_hopeless_folders_end_with_the_cause(tmp_path, photos, cause):
    (tmp_path / "images").mkdir()
    for number, photo in enumerate(photos):
        save(tmp_path / "images" / f"{number}.jpg", *photo)
    with pytest.raises(SystemExit, match=cause):
        main(["reconstruct", str(tmp_path / "images"), str(tmp_path / "out"), *FLAGS])
    assert not (tmp_path / "out" / "database.db").exists()


@pytest.mark.skipif(not shutil.which("colmap"), reason="needs the colmap program")
def test_the_colmap_program_opens_the_database_and_the_model(room, tmp_path):
    images, out, result = room
    colmap("model_converter", input_path=out / "sparse" / "0", output_path=tmp_path, output_type="TXT")
    lines = (tmp_path / "points3D.txt").read_text().splitlines()
    assert sum(not line.startswith("#") for line in lines) == result.models[0].num_points3D()
    database = shutil.copy(out / "database.db", tmp_path)
    colmap("mapper", database_path=database, image_path=images, output_path=tmp_path)
    assert worst_error(pycolmap.Reconstruction(tmp_path / "0"), VIEWS) < 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_in_a_browser_and_keeps_names_as_text(room, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    report, faults, requests = shutil.copy(room[1] / "report.html", tmp_path), [], []
    offline = ["--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{report}")
        page.wait_for_selector("body[data-ready]")
        assert page.inner_text("#summary").startswith("5 of 6 images")
        assert page.locator("#unregistered td").all_text_contents() == [HOSTILE, room[2].unregistered[HOSTILE]]
        assert "<b>notes.txt" in page.locator("#skipped td").all_text_contents()
        assert page.locator("img, b").count() == 0
        assert page.locator("#graph circle").count() == 6
        assert page.locator("#graph path").count() == sum(map(bool, room[2].pairs.values()))
        drawn = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter(Boolean).length"
        assert page.locator("#samples canvas").first.evaluate(drawn) > 100_000
        scene = page.locator("#scene")
        before = scene.evaluate(drawn)
        scene.drag_to(scene, source_position={"x": 200, "y": 200}, target_position={"x": 300, "y": 230})
        assert 5000 < scene.evaluate(drawn) != before > 5000
    assert faults == []
    assert [url for url in requests if not url.startswith("data:")] == [f"file://{report}"]
