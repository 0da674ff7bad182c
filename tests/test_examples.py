"""Each script in examples/, against a known answer."""

import runpy
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from s3match.training import network
from s3match.weights import load_weights


@pytest.fixture
def run(monkeypatch, capsys):
    def numbers_printed_by(name, *arguments):
        """The numbers after the colon of each line."""
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("wrote")]
        return [[float(word) for word in line.split(":")[1].split()] for line in lines]

    return numbers_printed_by


def test_panorama(run, photos, tmp_path):
    whole = photos["coffee"][:300, :500]
    cv2.imwrite(str(tmp_path / "a.png"), whole[:, :320])
    cv2.imwrite(str(tmp_path / "b.png"), whole[:, 180:])
    run("panorama.py", tmp_path / "a.png", tmp_path / "b.png", tmp_path / "joined.png")
    joined = cv2.imread(str(tmp_path / "joined.png"))
    assert joined.shape == whole.shape and np.abs(joined - whole.astype(int)).mean() < 2


def test_relative_pose(run, assets):
    (inliers,), (turn,), direction = run("relative_pose.py", assets / "a.jpg", assets / "b.jpg", 994.978)
    assert inliers > 300 and turn < 0.5 and np.allclose(direction, [1, 0, 0], atol=0.05)


def test_kornia_tensors(run, assets):
    (count,), (difference,) = run("kornia_tensors.py", assets / "coffee.jpg")
    assert count > 200 and difference < 3


def test_hloc_files(run, assets, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "a.jpg", "b.jpg":
        shutil.copy(assets / name, tmp_path / "photos")
    [(count, x, y)] = run("hloc_files.py", tmp_path / "photos", tmp_path / "out")
    assert count > 300 and 10 < abs(x) < 60 and abs(y) < 0.5


def test_fine_tune(run, assets, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "VIEW_SIZE", 96)
    monkeypatch.setattr(network, "VALIDATION_BATCHES", 1)
    pair, options = (assets / "a.jpg", assets / "b.jpg"), ("--steps", 2, "--model", "network")
    (shipped,), (tuned,) = run("fine_tune.py", assets, tmp_path, *pair, *options)
    assert tuned > shipped / 2 > 150
    assert load_weights(tmp_path / "weights.safetensors").fingerprint != load_weights().fingerprint
