"""Readers, training and evaluation for landmarks, on small made-up data sets and a stand-in for the backbone."""

import json
from itertools import combinations

import numpy as np
import pytest
import scipy.io
import scipy.ndimage
import timm
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer

from eval import landmark_ablation
from eval import landmarks as evaluation
from s3match.landmarks import backbone, datasets
from s3match.landmarks.datasets import Annotation, read_annotations
from s3match.landmarks.head import Head, Settings, load_head
from s3match.landmarks.matching import View, match_views
from s3match.training import landmark_views, landmarks
from s3match.training.budget import Budget
from s3match.training.landmark_consensus import cycle_consistent
from s3match.training.landmark_pairs import Link, Recipe, random_batch
from s3match.training.landmark_views import Views
from s3match.training.landmarks import choose_labelled, labelled_links, train_head, train_landmarks


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """An untrained transformer with 4 x 4 patches, small splits, and no training curves."""

    def create_model(name, pretrained, img_size):
        torch.manual_seed(0)
        model = VisionTransformer(img_size, img_size // 4, 3, 0, embed_dim=384, depth=0)
        model.blocks = torch.nn.Sequential(*[torch.nn.Identity()] * 10)
        model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
        return model

    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr(datasets, "WILLOW_TRAINING_IMAGES", 2)
    monkeypatch.setattr(landmark_views, "OBJECT_VIEWS", 2)
    monkeypatch.setattr("s3match.training.budget.REPORTS", 1)
    backbone.load_backbone.cache_clear()
    yield
    backbone.load_backbone.cache_clear()


def write_photo(path, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((80, 60)).save(path)


def write_willow(folder, shuffle=False):
    rng = np.random.default_rng(0)
    for kind in "Cup", "Hat":
        shape = rng.uniform(10, 50, (2, 10))
        for number in range(5):
            write_photo(folder / kind / f"{number}.png", rng)
            points = (shape + rng.normal(0, 1, (2, 10)))[:, : 8 if number == 1 else 10]
            scipy.io.savemat(folder / kind / f"{number}.mat", {"pts_coord": np.roll(points, number * shuffle, 1)})
    return folder


def write_voc(folder):
    root, rng = folder / "TrainVal/VOCdevkit/VOC2011", np.random.default_rng(0)
    for name in "Annotations", "ImageSets/Main", "../../../annotations/cat", "../../../annotations/person":
        (root / name).mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_text("2008_000001\n")
    (root / "ImageSets/Main/val.txt").write_text("2008_000002\n2009_000003\n")
    for image, names in ("2008_000001", "abc"), ("2008_000002", "abcd"), ("2009_000003", "dbe"):
        write_photo(root / f"JPEGImages/{image}.jpg", rng)
        outlines = "".join(f"<object><truncated>{flag}</truncated></object>" for flag in (0, 1, 0))
        (root / f"Annotations/{image}.xml").write_text(f"<annotation>{outlines}</annotation>")
        points = "".join(f'<keypoint name="{name}" x="{10 * i}.5" y="{i * i}"/>' for i, name in enumerate(names))
        for kind, number in ("cat", 1), ("cat", 2), ("person", 3):
            text = f"<annotation><keypoints>{points}</keypoints></annotation>"
            (folder / f"annotations/{kind}/{image}_{number}.xml").write_text(text)
    return folder


def planted(rng, count):
    """Objects whose features are one smooth field, each with its own noise and its own order of eight landmarks."""
    field = scipy.ndimage.zoom(rng.normal(size=(4, 4, 384)), (2, 2, 1), order=1).reshape(64, 384)
    shape = rng.uniform(-0.8, 0.8, (8, 2))
    orders = [rng.permutation(8) for _ in range(count)]
    maps = torch.nn.functional.normalize(torch.tensor(field + rng.normal(0, 0.5, (count, 2, 64, 384))), dim=-1)
    points = [shape[order] + rng.normal(0, 0.01, (2, 8, 2)) for order in orders]
    return [Views(patches.bfloat16(), some, True) for patches, some in zip(maps, points, strict=True)], orders


def test_willow_splits_leave_out_incomplete_files(tmp_path):
    train, test = (read_annotations(write_willow(tmp_path), split) for split in ("train", "test"))
    assert [(item.kind, item.image.stem) for item in train] == [("Cup", "0"), ("Cup", "2"), ("Hat", "0"), ("Hat", "2")]
    assert [item.image.stem for item in test] == ["3", "4"] * 2
    np.testing.assert_array_equal(train[0].points.T, scipy.io.loadmat(tmp_path / "Cup/0.mat")["pts_coord"])
    (tmp_path / "Hat/3.mat").write_text("damaged")
    with pytest.raises(ValueError, match="3.mat"):
        read_annotations(tmp_path, "train")


def test_voc_matches_by_name_and_leaves_out_hard_objects(tmp_path):
    assert len(read_annotations(write_voc(tmp_path), "train")) == 2
    first, second, person = read_annotations(tmp_path, "test")
    assert (first.kind, second.kind, person.image.name) == ("cat", "cat", "2008_000002.jpg")
    assert first.shared_with(second).tolist() == [[1, 1], [3, 0]] and first.points[3].tolist() == [30.5, 9]
    (tmp_path / "annotations/cat/2008_000002_1.xml").write_text("<annotation>")
    with pytest.raises(ValueError, match="2008_000002_1.xml"):
        read_annotations(tmp_path, "test")


def test_label_free_training_does_not_read_the_order_of_landmarks_or_the_test_split(tmp_path):
    plain, shuffled = write_willow(tmp_path / "plain"), write_willow(tmp_path / "shuffled", shuffle=True)
    (shuffled / "Cup/4.png").write_text("damaged")
    first, second = (load_head(train_landmarks(data, data / "out", minutes=1, steps=2)) for data in (plain, shuffled))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_bbgm_trains_on_photos_and_resumes(tmp_path):
    write_photo(tmp_path / "photos/one.jpg", np.random.default_rng(0))
    for steps in 1, 2:
        path = train_landmarks(tmp_path / "photos", tmp_path / "out", minutes=1, steps=steps, backend="bbgm")
    assert load_head(path).settings.backend == "bbgm"
    assert [row["step"] for row in json.loads((tmp_path / "out/landmarks.log.json").read_text())] == [1, 2]
    with pytest.raises(ValueError, match="has the bbgm back end"):
        train_landmarks(tmp_path / "photos", tmp_path / "out", minutes=1)
    with pytest.raises(ValueError, match="which is 0, not 4"):
        train_landmarks(tmp_path / "photos", tmp_path / "other", minutes=1, labels=4)


def test_fine_tuning_starts_from_the_shipped_head_with_true_links(tmp_path):
    labelled = choose_labelled(read_annotations(write_willow(tmp_path), "train"), 3)
    links = labelled_links(labelled)
    assert [link[:2] for link in links] == [(0, 1), (1, 0)]
    a, b = (item.by_position().points[nodes] for item, nodes in zip(labelled, links[0].nodes.T, strict=False))
    assert len(a) == 10 and np.abs(a - b).max() < 6
    tuned = load_head(train_landmarks(tmp_path, tmp_path / "out", minutes=1, steps=1, labels=3))
    assert 0 < (tuned.encoder.reduce.weight - load_head().encoder.reduce.weight).abs().max() < 0.01


def test_training_learns_to_match_objects_it_has_not_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(landmarks, "CONSENSUS_STEPS", (20,))
    monkeypatch.setattr("s3match.training.landmark_pairs.MAX_OUTLIERS", 3)
    monkeypatch.setattr("s3match.training.budget.WARM_UP", 3)
    (*objects, a, b), (*_, order_a, order_b) = planted(np.random.default_rng(0), 7)
    torch.manual_seed(0)
    head = Head(Settings())
    views = [[View(item.patches[0], item.points[0])] for item in (a, b)]
    truth = np.argwhere(order_a[:, None] == order_b).tolist()
    assert match_views(head.eval(), *views)[0].tolist() != truth
    train_head(head, objects, tmp_path, Budget(steps=40), Recipe())
    assert match_views(head, *views)[0].tolist() == truth


@pytest.mark.parametrize("seed", range(6))
def test_labels_join_the_same_places(seed):
    """Features that encode position show where each node was read."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    centres = (torch.arange(16) + 0.5) / 8 - 1
    patches, shape = torch.cartesian_prod(centres, centres).expand(2, -1, -1), rng.uniform(-0.8, 0.8, (8, 2))
    orders = [rng.permutation(8) for _ in range(2)]
    objects = [Views(patches, np.stack([shape[order]] * 2), True) for order in orders]
    batch = random_batch(rng, objects, [Link(0, 1, np.argwhere(orders[0][:, None] == orders[1]))], Recipe())
    labels = batch.labels.view(*batch.a.valid.shape, -1)
    whole = labels.sum(2) > 0.99
    assert whole.sum() > 30 and (labels.sum(1) < 1.01).all()
    assert (labels @ batch.b.features[:, :, 0] - batch.a.features[:, :, 0])[whole].norm(dim=-1).mean() < 0.08


def test_cycles_outvote_a_wrong_match_and_reach_a_missing_one():
    orders = [np.random.default_rng(seed).permutation(5) for seed in range(6)]
    truth = {(a, b): np.argwhere(orders[a][:, None] == orders[b]) for a in range(6) for b in range(6)}
    matches = [Link(a, b, truth[a, b]) for a, b in combinations(range(6), 2) if (a, b) != (4, 5)]
    matches[0] = Link(0, 1, np.stack([truth[0, 1][:, 0], np.roll(truth[0, 1][:, 1], 1)], 1))
    links = {link[:2]: link.nodes for link in cycle_consistent(matches, [5] * 6)}
    assert all(np.array_equal(links[pair], truth[pair]) for pair in [(0, 1), (1, 0), (0, 2)])
    assert np.array_equal(links[4, 5], truth[4, 5])


def test_scores_and_outliers_follow_the_protocol(tmp_path):
    problems = {"cup": [evaluation.Problem(None, None, np.array([[0, 1], [1, 0], [2, 2], [3, 3]]))]}
    answers = {"cup": [np.array([[0, 1], [2, 2], [3, 0]])]}
    assert evaluation.score(answers, problems, f1=False) == [50, 50]
    assert evaluation.score(answers, problems, f1=True)[0] == pytest.approx(100 * 4 / 7)
    assert evaluation.best_cut(answers, problems, f1=True)[0] == pytest.approx(100 * 4 / 6)
    item = Annotation(tmp_path, "cup", np.array([[0.0, 0], [9, 0], [0, 9]]), tuple("abc"))
    a, b = (evaluation.add_outliers(np.random.default_rng(seed), item, (900, 900), 10) for seed in (0, 1))
    assert (a.points[3:].sum(1) <= 9).sum() == 5 and len(a.shared_with(b)) == 3


def test_evaluation_commands_print_their_tables(tmp_path, capsys):
    willow, voc = write_willow(tmp_path / "willow"), write_voc(tmp_path / "voc")
    evaluation.main([str(willow), "--outliers", "0", "2"])
    evaluation.main([str(voc), "--outliers", "0"])
    evaluation.main([str(voc), "--outliers", "0", "--all-keypoints"])
    landmark_ablation.main([str(willow), str(tmp_path / "out"), "without-Cup", "--steps", "1"])
    printed = capsys.readouterr().out
    for title in "Accuracy, 0 outliers, 2 pairs", "F1, 2 outliers, 2 pairs", "F1, 0 outliers, 1 pairs", "without-Cup":
        assert title in printed
