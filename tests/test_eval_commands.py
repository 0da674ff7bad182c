"""The evaluation commands, on small rendered folders in the published layouts."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from eval import (
    ablation,
    attention,
    batching,
    benchmark,
    datasets,
    hard,
    hpatches,
    megadepth,
    methods,
    scaling,
    scenes,
    speed,
    stages,
    workloads,
)
from eval.peers import Peer
from eval.truth import pose_error
from eval.views import read_rgb, write_rgb

SIZE = (320, 240)
K = np.array([[300.0, 0, 159.5], [0, 300, 119.5], [0, 0, 1]])
SIFT = ["--methods", "sift", "--device", "cpu", "--seeds", "1"]


def camera(degrees):
    """World to camera, on a circle of radius 5 round the origin."""
    pose = np.eye(4)
    pose[:3, :3], pose[2, 3] = Rotation.from_euler("xy", [0.3 * degrees, degrees], degrees=True).as_matrix(), 5
    return pose


def render(pose, seed=0):
    """A textured card in front of a textured wall."""
    image = np.zeros((*SIZE[::-1], 3), np.uint8)
    for number, (depth, half, side) in enumerate([(1.5, 4, 480), (-0.5, 0.9, 120)]):
        step = 2 * half / side
        warp = K @ pose[:3] @ np.array([[step, 0, -half], [0, step, -half], [0, 0, depth], [0, 0, 1]])
        texture = workloads.texture((side, side), 2 * seed + number)
        cv2.warpPerspective(texture, warp, SIZE, image, borderMode=cv2.BORDER_TRANSPARENT)
    return image


def write_sequence(folder, suffix, seed):
    folder.mkdir(parents=True)
    image, warp = workloads.texture(SIZE, seed), np.diag([1.2, 1.2, 1]) @ workloads.known_warp(SIZE)
    write_rgb(folder / f"1.{suffix}", image)
    write_rgb(folder / f"2.{suffix}", cv2.warpPerspective(image, warp, (400, 300)))
    np.savetxt(folder / "H_1_2", warp)


def run(main, capsys, *arguments):
    """The command's output, and its first table as one dict a row."""
    main(list(map(str, arguments)))
    output = capsys.readouterr().out
    block = next(block for block in output.split("\n\n") if block.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
    return output, [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_sequence(folder / "planar" / "v_shapes", "ppm", seed=20)
    write_sequence(folder / "planar" / "i_dc", "png", seed=21)
    for seed, name in enumerate(["tourism", "wide", "indoor"]):
        a, b = (scenes.Photo(str(n), render(camera(n), seed), K, camera(n), np.zeros((0, 3))) for n in (-8, 8))
        hard.write_pairs(folder / name, [("cards", (a, b))])
    return folder


@pytest.fixture
def megadepth_lists(tmp_path):
    names = ["Undistorted_SfM/0015/images/a.jpg", "Undistorted_SfM/0015/images/b.jpg"]
    poses = [camera(-8), camera(8)]
    (tmp_path / names[0]).parent.mkdir(parents=True)
    for name, pose in zip(names, poses, strict=True):
        write_rgb(tmp_path / name, render(pose))
    a_to_b = poses[1] @ np.linalg.inv(poses[0])
    item = {"pair_names": names, "K0": K.tolist(), "K1": K.tolist(), "T_0to1": a_to_b.tolist()}
    (tmp_path / "list.json").write_text(json.dumps([item]))
    scene = {"image_paths": [None, *names], "intrinsics": [None, K, K], "poses": [None, *poses]}
    (tmp_path / "0015.npz").write_bytes(pickle.dumps(scene | {"pair_infos": [((1, 2), 0.3, None)]}))
    return tmp_path


def test_hpatches_resizes_the_truth_and_prints_its_protocol(data, capsys):
    output, rows = run(hpatches.main, capsys, data / "planar", *SIFT)
    assert "short side 480" in output and "PoseLib" in output
    assert [(row["Scenes"], row["Pairs"]) for row in rows] == [("all", "1"), ("viewpoint", "1")]
    assert float(rows[0]["AUC@3 px"]) > 85
    _, rows = run(hpatches.main, capsys, data / "planar", "--all-sequences", "--short-side", 200, *SIFT)
    assert rows[0]["Pairs"] == "2" and float(rows[0]["AUC@3 px"]) > 85


def test_megadepth_reads_both_lists_alike(megadepth_lists, capsys):
    folder, options = megadepth_lists, ["--long-side", 480, *SIFT]
    output, rows = run(megadepth.main, capsys, folder, folder / "list.json", *options)
    assert "long side 480" in output and "PoseLib" in output
    assert float(rows[0]["AUC@10°"]) > 85
    assert run(megadepth.main, capsys, folder, folder / "0015.npz", "--allow-pickle", *options)[1] == rows


def test_megadepth_unpickles_only_on_request(megadepth_lists):
    with pytest.raises(ValueError, match="0015.npz.*--allow-pickle"):
        megadepth.read_list(megadepth_lists / "0015.npz")


@pytest.mark.parametrize("content", ["", "[]", "[{}]", "{", "[1]"])
def test_megadepth_names_a_bad_list(tmp_path, content):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match="bad.json"):
        megadepth.read_list(tmp_path / "bad.json")


def test_benchmark_scores_plots_and_feeds_the_speed_plot(data, tmp_path, capsys):
    _, (row,) = run(benchmark.main, capsys, data, "--out", tmp_path, *SIFT)
    figures = [float(row[name]) for name in ("planar", "tourism", "wide", "indoor")]
    assert min(figures) > 70
    assert float(row["suite"]) == pytest.approx(np.mean(figures), abs=0.1)
    saved = json.loads((tmp_path / "results.json").read_text())["methods"]["sift"]["pairs"]
    assert [record["name"] for record in saved["planar"]] == ["i_dc/1-2", "v_shapes/1-2"]
    assert saved["wide"][0]["correct"] > 0.7 * saved["wide"][0]["matches"]
    plot = ["--accuracy", tmp_path / "results.json", "--plot", tmp_path / "speed.png"]
    assert "5 pairs" in run(speed.main, capsys, data, "--methods", "sift", *plot)[0]
    for name in ("errors.png", "worst-sift-wide.jpg", "speed.png"):
        assert read_rgb(tmp_path / name).std() > 10


def test_sift_survives_turns_and_each_image_is_extracted_once(data, capsys, monkeypatch):
    extracted, extract = [], Peer.extract
    monkeypatch.setattr(Peer, "extract", lambda self, image: extracted.append(image) or extract(self, image))
    _, (row,) = run(benchmark.main, capsys, data, "--sets", "rotation", "scale", "--no-cache", *SIFT)
    assert row["rotation"] == "100.0" and float(row["scale"]) > 60
    assert len(extracted) == 2 * (1 + 5 + 3)


def test_workers_agree_with_one_process(data, capsys):
    arguments = data, "--sets", "suite", "false", "--no-cache", *SIFT
    assert run(benchmark.main, capsys, *arguments, "--jobs", 2) == run(benchmark.main, capsys, *arguments)


def test_a_blank_pair_is_a_failure_that_counts(data, tmp_path, capsys):
    shutil.copytree(data / "planar", tmp_path / "planar")
    write_rgb(tmp_path / "planar" / "i_dc" / "2.png", np.zeros((300, 400, 3), np.uint8))
    _, (row,) = run(benchmark.main, capsys, tmp_path, "--sets", "planar", "--out", tmp_path / "out", *SIFT)
    assert 40 < float(row["planar"]) <= 50
    saved = json.loads((tmp_path / "out" / "results.json").read_text())
    assert saved["methods"]["sift"]["pairs"]["planar"][0]["errors"] == [None]


def test_peer_cache_is_keyed_on_pixels(monkeypatch):
    a, b = render(camera(0)), render(camera(5))
    first = methods.load("sift", "cpu", cached=True)
    expected = first.match(first.extract(a), first.extract(b))
    for stage in ("extract", "match"):
        monkeypatch.setattr(Peer, stage, lambda *arguments: 1 / 0)
    second = methods.load("sift", "cpu", cached=True)
    assert np.array_equal(second.match(second.extract(a.copy()), second.extract(b)).points_b, expected.points_b)
    a[0, 0, 0] ^= 1
    with pytest.raises(ZeroDivisionError):
        second.extract(a)


def test_damaged_layouts_are_named(data, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    (tmp_path / "planar" / "i_dc" / "H_1_2").write_text("1 0 0")
    with pytest.raises(ValueError, match="H_1_2"):
        datasets.read_hpatches(tmp_path / "planar")
    (tmp_path / "wide" / "pairs.txt").write_text("\na.jpg b.jpg 0 0 1\n")
    with pytest.raises(ValueError, match="pairs.txt, line 2"):
        datasets.read_pose_pairs(tmp_path / "wide")


def test_a_missing_folder_ends_with_one_line(tmp_path):
    command = [sys.executable, "-m", "eval.benchmark", str(tmp_path / "absent")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1 and "absent" in result.stderr


def test_hard_set_from_a_reconstruction_has_true_poses(tmp_path):
    (tmp_path / "scene").mkdir()
    poses = [camera(degrees) for degrees in range(-20, 21, 8)]
    for number, pose in enumerate(poses):
        write_rgb(tmp_path / "scene" / f"{number}.png", render(pose))
    # pycolmap installs signal handlers, so it gets a process of its own.
    script = (
        "import sys, pathlib, numpy; from eval import hard, scenes; root = pathlib.Path(sys.argv[1]); "
        "pairs = hard.scene_pairs(scenes.reconstruct(root / 'scene'), numpy.random.default_rng(0)); "
        "hard.write_pairs(root / 'set', list(pairs))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[1])
    pairs = datasets.read_pose_pairs(tmp_path / "set")
    assert {pair.kind for pair in pairs} == {"wide", "zoom", "tilt", "relit", "overlap"}
    for pair in pairs:
        a, b = (poses[int(view.path.stem[-1])] for view in (pair.a, pair.b))
        true = b @ np.linalg.inv(a)
        assert pose_error(pair.truth.a_to_b[:3, :3], pair.truth.a_to_b[:3, 3], true) < 2


def test_scan_points_lie_at_their_depth(tmp_path):
    (tmp_path / "depth").mkdir()
    write_rgb(tmp_path / "0.jpg", render(camera(0)))
    Image.fromarray(np.full(SIZE[::-1], 2000, np.uint16)).save(tmp_path / "depth" / "0.png")
    np.savetxt(tmp_path / "K.txt", K)
    np.savetxt(tmp_path / "poses.txt", np.linalg.inv(camera(0)).reshape(1, 16))
    (photo,) = scenes.read_scan(tmp_path)
    assert photo.points[:, 2] == pytest.approx(-3)
    assert photo.project(photo.points)[1].all()


def test_hard_set_is_never_overwritten(tmp_path):
    with pytest.raises(FileExistsError):
        hard.main([str(tmp_path), "--out", str(tmp_path)])


def test_scaling_sees_a_child_s_memory_and_failure():
    # A child's peak counts its parent's, so the parent here is a fresh process.
    child = "print(len(b'x' * (400 << 20)))"
    script = f"import sys; from eval.scaling import measure; print(measure(sys.executable, '-c', {child!r}).peak_mb)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert 400 < int(output) < 450
    with pytest.raises(ChildProcessError, match="status 3"):
        scaling.measure(sys.executable, "-c", "raise SystemExit(3)")


def test_ablation_runs_every_row_on_the_product(data, tmp_path, capsys):
    shutil.copytree(data / "planar" / "i_dc", tmp_path / "planar" / "i_dc")
    _, rows = run(ablation.main, capsys, tmp_path, "--sets", "planar", "--seeds", 1, "--device", "cpu")
    assert [row["Method"] for row in rows] == ["balanced", *ablation.REMOVALS]
    assert float(rows[0]["planar"]) > 80


def test_stages_count_the_unet_as_most_of_the_arithmetic(data, capsys):
    _, rows = run(stages.main, capsys, data, "--pairs", 1, "--preset", "fast")
    products = {row["Stage"]: int(row["Multiply-adds, millions"]) for row in rows}
    assert products["All"] > products["U-Net"] > products["All"] / 2 and products["SCGM"] > 0


def test_a_batch_shares_its_operations_and_waits(data, capsys):
    _, (single, batch) = run(batching.main, capsys, data, "--pairs", 1, "--sizes", 1, 4, "--device", "cpu")
    assert all(float(single[name]) > 1.5 * float(batch[name]) > 0 for name in batching.HEADER[2:])


def test_the_attention_picture_is_drawn(assets, tmp_path):
    attention.main([str(assets / "a.jpg"), str(assets / "b.jpg"), str(tmp_path / "p.png"), "--keep", "0.7"])
    red, _, blue = read_rgb(tmp_path / "p.png").astype(int).T
    assert min((red > blue + 80).mean(), (blue > red + 80).mean()) > 0.02


def test_scaling_workload_recovers_its_warp(tmp_path):
    workloads.write(tmp_path / "pair", 0.0768)
    for pairs in (None, 2):
        found = workloads.match(tmp_path / "pair", pairs, device="cpu")
        assert found["size"] == "320 × 240" and found["error_px"] < 0.5
