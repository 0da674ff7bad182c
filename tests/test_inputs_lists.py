"""Fuzzing of the pair and intrinsics lists."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s3match.sfm.lists import read_intrinsics, read_pairs

NAMES = ["a.jpg", "b c.jpg", "sub/é.jpg"]
PIECES = [*NAMES, "500 510 320 240", "1e999", "-0", *" \t\r\n,;|\"'#*[]\\.\0\ufeff\xa0"]


@pytest.mark.parametrize("read", [read_pairs, read_intrinsics])
@settings(max_examples=150)
@given(data=st.lists(st.sampled_from(PIECES), max_size=8).map(lambda parts: "".join(parts).encode()) | st.binary())
def test_any_file_is_read_or_named(tmp_path_factory, read, data):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.txt").write_bytes(data)
    try:
        found = read(path, NAMES)
    except ValueError as error:
        assert "fuzzed.txt" in str(error)
    else:
        assert found and set(np.ravel(list(found))) <= set(NAMES)


@given(
    separator=st.sampled_from([" ", "\t", ",", "; ", "\xa0"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    quote=st.sampled_from(["", '"']),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_lists_however_they_were_saved(tmp_path_factory, separator, newline, quote, encoding):
    def saved(rows):
        lines = (separator.join(f"{quote}{field}{quote}" for field in row) for row in rows)
        (path := tmp_path_factory.getbasetemp() / "saved.txt").write_bytes(newline.join(lines).encode(encoding))
        return path

    pairs, camera = [(NAMES[0], NAMES[1]), (NAMES[1], NAMES[2])], (500.5, 510, 320, 240)
    assert read_pairs(saved(pairs), NAMES) == pairs
    assert read_intrinsics(saved((name, *camera) for name in NAMES), NAMES) == dict.fromkeys(NAMES, camera)
