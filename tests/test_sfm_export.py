"""Exports, the cache, and the safety of the output folder."""

import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pycolmap
import pytest
from PIL import Image
from test_sfm_scene import FLAGS, QUICK, colmap, save, save_room, transfer

import s3match
from s3match.sfm import jobs, pairs
from s3match.sfm.workspace import CACHE, open_workspace


def rows(path):
    with closing(sqlite3.connect(path)) as database:
        tables = "cameras", "images", "keypoints", "descriptors", "matches", "two_view_geometries"
        return {table: set(database.execute(f"SELECT * FROM {table}")) for table in tables}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    images, out = save_room(tmp_path_factory.mktemp("images")), tmp_path_factory.mktemp("out")
    s3match.export(images, out, **QUICK)
    return images, out


@pytest.fixture
def warm(exported, tmp_path):
    """Copies of the photos and of their cache."""
    shutil.copytree(exported[1] / CACHE, tmp_path / "out" / CACHE)
    return Path(shutil.copytree(exported[0], tmp_path / "images")), tmp_path / "out"


def test_database_and_hloc_files_hold_the_same_true_matches(exported, warm):
    result = s3match.export(*warm, format="hloc", **QUICK)
    features, matches, listed = result.files
    named = [line.split() for line in listed.read_text().splitlines()]
    assert (len(named), result.extracted, result.matched) == (10, 0, 0)
    with h5py.File(features) as points, h5py.File(matches) as found:
        database = pycolmap.Database.open(exported[1] / "database.db")
        for a, b in named:
            partners, scores = (found[a][b][name][:] for name in ("matches0", "matching_scores0"))
            points_a, points_b = points[a]["keypoints"][:], points[b]["keypoints"][:]
            own = np.flatnonzero(partners >= 0)
            assert (points_a.dtype, partners.dtype, list(points[a]["image_size"])) == (np.float32, np.int32, [400, 300])
            assert ((scores > 0) == (partners >= 0)).all()
            misses = transfer(points_a[own], int(a[0]), int(b[0])) - points_b[partners[own]]
            assert np.median(np.hypot(*misses.T)) < 0.3
            ids = [database.read_image_with_name(name).image_id for name in (a, b)]
            assert np.allclose(database.read_keypoints(ids[0]), points_a + 0.5)
            assert dict(database.read_two_view_geometry(*ids).inlier_matches) == dict(
                zip(own, partners[own], strict=True)
            )
        database.close()


def test_only_new_photos_and_settings_cause_work(warm):
    images, out = warm
    (images / "0.jpg").rename(images / "renamed.jpg")
    save(images / "5.jpg", 5)
    added = s3match.export(images, out, **QUICK)
    assert (added.extracted, added.matched) == (1, 5)
    save(images / "5.jpg", 5, zoom=1.1)
    assert s3match.export(images, out, pairs="sequential", neighbours=1, **QUICK).extracted == 1
    assert s3match.export(images, out, pairs="sequential", neighbours=1, **QUICK | {"max_size": 320}).extracted == 6


def test_pairs_follow_the_mode(warm, tmp_path):
    (tmp_path / "pairs.txt").write_text("3.jpg 1.jpg\n1.jpg 3.jpg\n0.jpg 1.jpg\n")
    listed = s3match.export(*warm, pairs=tmp_path / "pairs.txt", **QUICK)
    assert sorted(listed.pairs) == [("0.jpg", "1.jpg"), ("1.jpg", "3.jpg")]
    (warm[0] / "4.jpg").rename(warm[0] / "10.jpg")
    frames = s3match.export(*warm, pairs="sequential", neighbours=1, **QUICK)
    assert sorted(frames.pairs) == [("0.jpg", "1.jpg"), ("1.jpg", "2.jpg"), ("10.jpg", "3.jpg"), ("2.jpg", "3.jpg")]


def test_retrieval_finds_each_photos_own_room(warm, monkeypatch):
    save_room(warm[0] / "other", range(4), room=1)
    for name, value in ("NEIGHBOURS", 1), ("SHORTLIST", 1), ("RETRY_ROUNDS", 0):  # so that there is a shortlist
        monkeypatch.setattr(pairs, name, value)
    found = s3match.export(*warm, pairs="retrieval", neighbours=2, **QUICK).pairs
    assert 9 <= len(found) <= 16
    assert all(count > 100 and ("/" in a) == ("/" in b) for (a, b), count in found.items())


def test_a_turned_photo_is_joined_by_a_retry(warm):
    Image.open(warm[0] / "4.jpg").rotate(180).save(warm[0] / "4.jpg", quality=95)
    result = s3match.export(*warm, **QUICK)
    assert sum(count > 100 for pair, count in result.pairs.items() if "4.jpg" in pair) >= 2
    assert result.matched <= 4 + 4  # no other pair is retried


def test_adding_to_a_database_keeps_every_row(warm, tmp_path):
    images, out = warm
    theirs = tmp_path / "theirs.db"
    pycolmap.extract_features(theirs, images, image_names=["0.jpg", "1.jpg"])
    pycolmap.match_exhaustive(theirs)
    pycolmap.import_images(theirs, images, image_names=["2.jpg"])
    before = rows(theirs)
    result = s3match.export(images, out, database=theirs, **QUICK)
    after = rows(theirs)
    assert all(before[table] <= after[table] for table in before)
    assert list(result.skipped) == ["0.jpg", "1.jpg"]
    assert [len(after[table]) for table in ("images", "keypoints", "two_view_geometries")] == [5, 5, 1 + 3]
    save(images / "5.jpg", 5)
    shutil.copy(theirs, out / "database.db")
    s3match.export(images, out, **QUICK)
    grown = rows(out / "database.db")
    assert all(after[table] <= grown[table] for table in after)
    assert len(grown["two_view_geometries"]) == 1 + 6


def test_stored_keypoints_in_a_partly_different_order_get_no_new_matches(warm, tmp_path):
    images, out = warm
    s3match.export(images, out, **QUICK)
    theirs = shutil.copy(out / "database.db", tmp_path / "theirs.db")
    with pycolmap.Database.open(theirs) as database:
        image = database.read_image_with_name("0.jpg").image_id
        keypoints = database.read_keypoints(image)
        keypoints[-20:] = keypoints[-20:][::-1]
        database.update_keypoints(image, keypoints)
    assert list(s3match.export(images, out, database=theirs, **QUICK).skipped) == ["0.jpg"]


@pytest.mark.skipif(not shutil.which("colmap"), reason="needs the colmap program")
def test_the_colmap_program_still_maps_its_own_database(warm, tmp_path):
    images, out = warm
    theirs = tmp_path / "theirs.db"
    colmap("database_creator", database_path=theirs)
    s3match.export(images, out, database=theirs, cameras="single", **QUICK)
    colmap("mapper", database_path=theirs, image_path=images, output_path=tmp_path)
    assert pycolmap.Reconstruction(tmp_path / "0").num_reg_images() == 5


def test_files_of_the_user_are_replaced_only_when_asked(warm):
    images, out = warm
    (out / "database.db").write_text("mine")
    with pytest.raises(ValueError, match="not a COLMAP database"):
        s3match.export(images, out, **QUICK)
    with pytest.raises(FileExistsError, match="database.db"):
        s3match.reconstruct(images, out, **QUICK)
    assert (out / "database.db").read_text() == "mine"
    s3match.reconstruct(images, out, overwrite=True, **QUICK)
    pycolmap.Database.open(out / "database.db").close()
    s3match.reconstruct(images, out, **QUICK)
    (out / "sparse" / "0" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="sparse"):
        s3match.reconstruct(images, out, **QUICK)
    assert (out / "sparse" / "0" / "notes.txt").exists()


def test_a_second_run_on_one_folder_is_refused(warm):
    with open_workspace(warm[1], False), pytest.raises(OSError, match="another s3match run"):
        s3match.export(*warm, **QUICK)


def test_a_full_disk_and_damaged_cache_files_lose_nothing(exported, warm, monkeypatch):
    images, out = warm
    for kind, count in ("link", 3), ("features", 1):
        for path in sorted(out.glob(f"{CACHE}/*/{kind}/*"))[:count]:
            path.write_bytes(path.read_bytes()[:100])

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(jobs, "save_tensors", full)
        s3match.export(images, out, **QUICK)
    assert [path.name for path in out.iterdir()] == [CACHE]
    assert s3match.export(images, out, **QUICK).matched == 3
    assert rows(out / "database.db") == rows(exported[1] / "database.db")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_with_the_same_matches(exported, tmp_path, stop):
    command = [sys.executable, "-m", "s3match", "export", exported[0], tmp_path, *FLAGS]
    # A shell that runs the tests in the background makes its children ignore SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not any(tmp_path.glob(f"{CACHE}/*/link/[!.]*")):
            time.sleep(0.005)
        process.send_signal(stop)
    assert process.returncode in (130, -signal.SIGKILL)
    resumed = s3match.export(exported[0], tmp_path, **QUICK)
    assert resumed.extracted == 0
    assert resumed.matched < 10
    assert rows(tmp_path / "database.db") == rows(exported[1] / "database.db")


RAY_CLUSTER = """
import subprocess, sys, ray
cluster = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 * 2**20)
subprocess.run([*sys.argv[1:], "--ray", cluster["gcs_address"]], check=True)
"""
COMMAND_THAT_KILLS_A_WORKER = """
import os, signal, sys
from s3match.cli import main
from s3match.sfm import jobs

def match_or_die(*arguments, flag=sys.argv[3] + "/killed"):
    from s3match.sfm.jobs import match
    try:
        os.mkdir(flag)
    except FileExistsError:
        return match(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

jobs.match = match_or_die
main()
"""


def test_two_ray_workers_give_the_same_matches_though_one_is_killed(exported, tmp_path):
    pytest.importorskip("ray")
    # Without this file Ray asks cloud metadata servers where it runs, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    loopback = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-c", COMMAND_THAT_KILLS_A_WORKER, "export", exported[0], tmp_path, *FLAGS]
    subprocess.run([sys.executable, "-c", RAY_CLUSTER, *command], env=os.environ | loopback, check=True)
    assert (tmp_path / "killed").exists()
    assert rows(tmp_path / "database.db") == rows(exported[1] / "database.db")
