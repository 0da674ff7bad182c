"""Weights, features and matches on disk. Every release must open the files in formats/."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import s3match
from s3match.landmarks.head import load_head
from s3match.sfm.jobs import Recipe
from s3match.sfm.tracks import Link
from s3match.storage import atomic, load_tensors, save_tensors
from s3match.weights import load_weights

FORMATS = Path(__file__).parent / "formats"
WEIGHTS, FEATURES = FORMATS / "weights-1.safetensors", FORMATS / "features-1.safetensors"
FIELDS = "points_a", "points_b", "scores", "indices"
LOADERS = {"weights": load_weights, "features": s3match.Features.load, "matches": s3match.Matches.load}


def load(path):
    return LOADERS[path.name.split("-")[0]](path)


@pytest.mark.parametrize(("name", "solver"), [("weights-1", "spectral"), ("weights-scgm-1", "scgm")])
def test_weights_and_features_of_format_1(name, solver):
    matcher = s3match.Matcher(device="cpu", weights=FORMATS / f"{name}.safetensors", search=0)
    features = load(FEATURES)
    assert features.size == (101, 75) and features.descriptors.shape == (len(features), 8)
    assert np.array_equal(features.mask, np.indices((75, 101))[1] >= 20) and features.keypoints[:, 0].min() > 19.5
    assert matcher.match(features, features, solver=solver).solver == solver
    nearest = matcher.match(features, features, solver="nearest")
    assert len(nearest) > 0 and nearest.indices.max() < len(features)


@pytest.mark.parametrize("suffix", ["npz", "json", "csv"])
def test_matches_of_format_1(suffix):
    matches = load(FORMATS / f"matches-1.{suffix}")
    assert matches.points_a.tolist() == [[0, 0], [100.25, 3], [4000.125, 2999.5]]
    assert (matches.points_b - matches.points_a).tolist() == [[1.5, -2]] * 3
    assert matches.scores.tolist() == [0.75, 0.5, 0.25] and matches.indices.tolist() == [[3, 1], [0, 7], [2, 2]]
    assert (matches.solver, matches.pixel) == (("unknown", 1) if suffix == "csv" else ("scgm", 4))


def test_landmark_weights_of_format_1():
    head = load_head(FORMATS / "landmarks-1.safetensors")
    assert (head.settings.backend, head.settings.backbone.dim) == ("bbgm", 4)
    assert (head.encoder.reduce.bias == 0.25).all()


def test_cached_matches_of_format_1():
    stored, about = Recipe(FORMATS / "cache-1", "balanced", None, None, None, None).load("link", "pair")
    link = Link(**stored, **about)
    assert link.indices.tolist() == [[3, 1], [0, 7]] and link.shifts.tolist() == [[0.5, 0], [0, -1]]


def test_saved_features_match_as_fresh_ones(photos, tmp_path):
    matcher = s3match.Matcher(device="cpu", max_size=320, max_keypoints=256)
    a, b = matcher.extract(photos["a"], np.indices((500, 741))[1] > 99), matcher.extract(photos["b"])
    a.save(tmp_path / "é a.safetensors")
    fresh, stored = matcher.match(a, b), matcher.match(s3match.Features.load(tmp_path / "é a.safetensors"), b)
    assert len(fresh) > 50 and all(np.array_equal(getattr(fresh, name), getattr(stored, name)) for name in FIELDS)


@given(
    table=arrays(np.float32, st.tuples(st.integers(0, 4), st.just(7)), elements=st.floats(0, 2**20, width=32)),
    suffix=st.sampled_from(["npz", "json", "csv", "NPZ"]),
)
def test_matches_survive_exactly(tmp_path_factory, table, suffix):
    matches = s3match.Matches(table[:, :2], table[:, 2:4], table[:, 4], table[:, 5:].astype(np.int64), "spectral")
    path = tmp_path_factory.getbasetemp() / f"matches-trip.{suffix}"
    matches.save(path)
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(load(path), name), getattr(matches, name), strict=True)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_csv_saved_again_by_a_spreadsheet(tmp_path, encoding, newline):
    (tmp_path / "matches-1.csv").write_text((FORMATS / "matches-1.csv").read_text() + "\n", encoding, newline=newline)
    assert len(load(tmp_path / "matches-1.csv")) == 3


def test_mixing_networks_is_an_error(matcher):
    with pytest.raises(ValueError, match=f"image a come from network .* not this matcher's {matcher.fingerprint}"):
        matcher.match(load(FEATURES), np.zeros((9, 9)))


@pytest.mark.parametrize("name", ["features-1.safetensors", "matches-1.npz", "matches-1.json", "matches-1.csv"])
@given(
    changes=st.dictionaries(st.integers(0, 1500), st.sampled_from(b'\0\xff0179-.,"[]{}e\n'), max_size=3),
    cut=st.booleans(),
)
def test_a_damaged_file_loads_or_is_named(tmp_path_factory, name, changes, cut):
    data, path = bytearray((FORMATS / name).read_bytes()), tmp_path_factory.getbasetemp() / name
    for index, byte in changes.items():
        data[index % len(data)] = byte
    path.write_bytes(data[: min(changes, default=0)] if cut else data)
    try:
        loaded = load(path)
    except ValueError as error:
        assert name in str(error)
    else:
        assert loaded.scores.shape == (len(loaded),)


@pytest.mark.parametrize("source", [WEIGHTS, FEATURES], ids=lambda path: path.stem)
def test_files_that_do_not_fit(tmp_path, source):
    kind, path = source.name.split("-")[0], tmp_path / source.name
    tensors, settings = load_tensors(source, kind, 1)
    name = "logits" if kind == "features" else max(tensors, key=lambda name: tensors[name].size)
    for stored, cause in [
        ((kind, 2, tensors, settings), "format 2, newer than 1: upgrade"),
        (("other", 1, tensors, settings), f"not a {kind} file"),
        ((kind, 1, tensors, {}), "damaged|do not fit"),
        ((kind, 1, tensors | {name: tensors[name][1:]}, settings), "damaged|do not fit"),
        ((kind, 1, tensors | {name: tensors[name] * np.float32("nan")}, settings), ""),
    ]:
        save_tensors(path, *stored)
        with pytest.raises(ValueError, match=f"{source.name}.*({cause})"):
            load(path)


def test_newer_and_pickled_matches_are_refused(tmp_path):
    (tmp_path / "matches-2.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2, newer than 1: upgrade"):
        load(tmp_path / "matches-2.json")
    np.savez(tmp_path / "matches-1.npz", **dict(np.load(FORMATS / "matches-1.npz")) | {"solver": np.array("x", object)})
    with pytest.raises(ValueError, match="not an s3match matches file"):
        load(tmp_path / "matches-1.npz")


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    (target := tmp_path / "old.csv").write_text("old")
    with pytest.raises(OSError, match=r"No space.*old\.csv"), atomic(target) as temporary:
        temporary.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]


def test_a_write_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "real").touch(0o600)
    (link := tmp_path / "matches-link.json").symlink_to(target)
    load(FORMATS / "matches-1.npz").save(link)
    assert link.is_symlink() and len(load(link)) == 3 and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "cause"), [("m.txt", "should end in"), ("no/m.csv", "no folder"), ("pipe.csv", "ordinary")]
)
def test_places_that_cannot_be_written(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises((ValueError, OSError), match=f"{name}.*{cause}"):
        load(FORMATS / "matches-1.npz").save(tmp_path / name)


def test_a_plot_never_replaces_an_input(matcher, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(data := b"P5 1 1 255 x")
    for matches in matcher.match(photo, photo), *matcher.match_many([(photo, photo)]):
        with pytest.raises(OSError, match=r"photo\.png: it is an input"):
            matches.plot(photo)
    assert photo.read_bytes() == data
