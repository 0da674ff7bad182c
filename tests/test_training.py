"""The equations on worked examples, the supervision, and short runs of the train command."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import s3match
from s3match.cli import main
from s3match.training import budget, losses, network, objective, scenes, views
from s3match.weights import load_weights


def test_equation_1():
    assert losses.quality(torch.tensor([0.0, 2.0]), torch.tensor([0.8, 0.5])).tolist() == pytest.approx(
        [0.8, 0.5 / math.e]
    )


def test_equation_2():
    # Over the first four, the mean is 0.4 and the deviation 0.2.
    r, mask = torch.tensor([0.2, 0.6, 0.2, 0.6, 0.5, 0.9]), torch.arange(6) < 4
    assert losses.normalise_quality(r, mask).tolist() == pytest.approx([0, 1, 0, 1, 0.75, 1], abs=1e-4)


def test_equation_3():
    score_a, score_b, r = torch.tensor([[0.9, 0.2, 0.0], [0.7, 0.4, 0.0], [1.0, 0.0, 1.0]])
    negatives, maps = torch.tensor([[0.1, 0.3], [0.2, 0.0]]), torch.tensor([[0.1, 0.3], [0.5, 0.1]])
    loss = losses.detector_loss(score_a, score_b, r, torch.arange(3) < 2, negatives.square().mean(), maps.mean())
    assert loss.item() == pytest.approx(5 / 2 * (0.01 + 0.09 + 0.04 + 0.16) + (0.01 + 0.09 + 0.04) / 2 + 1.0 / 2)


def test_localisation_is_best_with_the_peak_on_the_point():
    logits = torch.zeros(1, 20, 20)
    logits[0, 8, 11:13] = 30
    loss = [losses.localisation_loss(logits, torch.tensor([[p]]), torch.ones(1, 1)) for p in ([11.5, 8], [11.5, 9.0])]
    assert loss[0].item() == pytest.approx(math.log(2), abs=1e-4) and loss[1] > 29


def test_a_pair_of_views_follows_the_homography_of_each_layer(photos, matcher, monkeypatch):
    monkeypatch.setattr(views, "LAYERED", 1)
    monkeypatch.setattr(views, "MOVING", 0)
    mild = views.Distortion(zoom=1.1, stretch=1.1)
    pair = views.random_pair(np.random.default_rng(4), photos["a"], photos["astronaut"], 512, mild)
    matches = matcher.match(*pair.views)
    points = torch.from_numpy(np.stack([matches.points_a, matches.points_b]))
    warped, visible = objective._follow(points, torch.from_numpy(pair.foreground), torch.from_numpy(pair.a_to_b)[None])
    x, y = matches.points_a.round().astype(int).T
    for layer in pair.foreground[0, y, x], ~pair.foreground[0, y, x]:
        assert layer.sum() > 20 and visible[:, layer].float().mean() > 0.9
        assert (warped - points.flip(0))[:, layer].norm(dim=-1).median() < 1


def test_a_scene_follows_its_correspondence_map(photos, matcher):
    rng, errors = np.random.default_rng(1), []
    for _ in range(4):  # some scenes have no overlap
        scene = scenes.random_scene(rng, photos["a"], [photos["coffee"], photos["astronaut"]], 512)
        matches = matcher.match(scene.a, scene.b)
        x, y = matches.points_b.round().astype(int).T
        errors += list(np.linalg.norm(scene.b_to_a[y, x] - matches.points_a, axis=1))
    assert len(errors) > 200 and np.nanmedian(errors) < 1


@pytest.fixture
def train(assets, monkeypatch):
    monkeypatch.setattr(network, "VIEW_SIZE", 96)
    monkeypatch.setattr(network, "VALIDATION_BATCHES", 1)
    monkeypatch.setattr(budget, "REPORTS", 2)
    return lambda out, *options: main(["train", str(assets), str(out), "--device", "cpu", *options])


def test_a_short_run_lowers_the_loss(train, tmp_path):
    train(tmp_path, "--model", "network", "--scratch", "--steps", "60")
    first, last = json.loads((tmp_path / "network.log.json").read_text())
    assert last["loss"] < 0.9 * first["loss"] and last["recall"] > first["recall"]
    assert (tmp_path / "network.curves.png").stat().st_size > 1000


def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    options = "--model", "network", "--steps", "6"
    train(tmp_path / "whole", *options)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(budget, "_write_log", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        train(tmp_path / "parts", *options)
    halfway = load_weights(tmp_path / "parts/weights.safetensors").fingerprint
    train(tmp_path / "parts", *options)
    whole, parts = (load_weights(tmp_path / name / "weights.safetensors").fingerprint for name in ("whole", "parts"))
    assert halfway != whole == parts


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fine_tuning_gives_a_network_and_an_scgm_that_match(train, tmp_path, photos, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    train(tmp_path, "--steps", "12", "--device", device)
    tuned = s3match.Matcher(weights=tmp_path / "weights.safetensors")
    matches = tuned.match(photos["a"], photos["b"])
    assert tuned.fingerprint != load_weights().fingerprint and matches.solver == "scgm" and len(matches) > 500


WORKER = """
import pathlib, sys, torch
from s3match.training import budget, workers
with workers.joined("cpu"):
    torch.manual_seed(0)
    model, out = torch.nn.Linear(1, 1, bias=False), pathlib.Path(sys.argv[1])
    budget.REPORTS = 1
    step = lambda rng: {"error": (model.weight - 2 * workers.rank()).square().sum()}
    budget.fit(model, torch.optim.SGD(model.parameters(), 0.2), step, dict, out, "toy", budget.Budget(steps=80))
    (out / f"{workers.rank()}.txt").write_text(repr(model.weight.item()))
"""


def test_two_workers_under_torchrun_share_their_gradients(tmp_path):
    """One worker pulls the weight to 0 and the other to 2."""
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    subprocess.run([*torchrun, "--local-addr", "127.0.0.1", tmp_path / "worker.py", tmp_path], check=True, timeout=200)
    first, second = (float((tmp_path / f"{rank}.txt").read_text()) for rank in (0, 1))
    assert first == second == pytest.approx(1, abs=0.01)
