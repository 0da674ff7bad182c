"""The match command."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import s3match
from s3match.cli import main


@pytest.fixture
def folder(assets, tmp_path, monkeypatch):
    for name in "a.jpg", "b.jpg":
        shutil.copy(assets / name, tmp_path)
    shutil.copy(Path(__file__).parent / "formats" / "features-1.safetensors", tmp_path / "features")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes((assets / "a.jpg").read_bytes()[:30000])
    (tmp_path / "album").mkdir()
    (tmp_path / "link.jpg").symlink_to("b.jpg")
    Image.new("L", (40, 30)).save(tmp_path / "blank.png")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_matches_a_summary_and_a_plot(folder, capsys):
    Image.fromarray(np.indices((500, 741))[1] < 400).save("left half é.png")
    main(
        ["match", "a.jpg", "b.jpg", "--preset", "fast", "--mask-a", "left half é.png", "-o", "m.csv", "--plot", "m.JPG"]
    )
    table = np.genfromtxt("m.csv", delimiter=",", names=True)
    assert len(table) > 50 and table["x_a"].max() < 399.5 and np.median(np.abs(table["y_a"] - table["y_b"])) < 0.5
    assert capsys.readouterr().out.startswith(f"{len(table)} matches")
    with Image.open("m.JPG") as plot:
        assert plot.format == "JPEG" and plot.width > 2 * plot.height


def test_no_matches_is_a_result(folder, capsys):
    main(["match", "blank.png", "blank.png", "-o", "m.json"])
    assert capsys.readouterr().out.startswith("0 matches") and len(s3match.Matches.load("m.json")) == 0


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("missing.jpg b.jpg", "missing.jpg: No such file"),
        ("empty.jpg b.jpg", "empty.jpg is empty"),
        ("cut.jpg b.jpg", "cut.jpg is damaged or truncated"),
        ("album b.jpg", "album: Is a directory"),
        ("a.jpg b.jpg --mask-a blank.png", "blank.png is 40 x 30, but a.jpg is 741 x 500"),
        ("a.jpg b.jpg --preset best", "'best'"),
        ("a.jpg b.jpg --solver magic", "'magic'"),
        ("a.jpg b.jpg --device cuda:99", "'cuda:99'"),
        ("a.jpg b.jpg --max-keypoints 1000000", "max_keypoints"),
        ("a.jpg b.jpg --weights a.jpg", "a.jpg is damaged, or is not an s3match weights file"),
        ("a.jpg b.jpg --weights features", "not a weights file"),
        ("a.jpg b.jpg -o m.txt", "m.txt should end in"),
        ("a.jpg b.jpg -o no/m.csv", "no folder no"),
        ("a.jpg b.jpg -o m.csv --plot m.doc", "m.doc should end in"),
        ("a.jpg b.jpg --plot link.jpg", "is an input"),
    ],
)
def test_a_fault_is_one_line_before_any_output(folder, capfd, arguments, named):
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    with pytest.raises(SystemExit) as stop:
        main(["match", *arguments.split()])
    assert stop.value.code.startswith("s3match: error: ") and named in stop.value.code and "\n" not in stop.value.code
    assert capfd.readouterr() == ("", "") and before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_the_process_prints_one_line_and_fails(folder):
    (folder / "cut.tif").write_bytes(b"II*\0\0\0\1\0" + bytes(99))
    run = subprocess.run([sys.executable, "-m", "s3match", "match", "cut.tif", "b.jpg"], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1) and "cut.tif is damaged" in run.stderr


def test_help_does_not_wait_for_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "s3match", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0 and "reconstruct" in run.stdout and " torch" not in run.stderr
