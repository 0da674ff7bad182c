"""Versioned files of named arrays, written atomically and read without pickle."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FilePath = str | os.PathLike[str]


@contextmanager
def atomic(path: FilePath) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` only if the block succeeds."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {target}: it is a folder")
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def save_tensors(
    path: FilePath, kind: str, version: int, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]
) -> None:
    header = json.dumps({"kind": kind, "version": version, "settings": settings})
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(contiguous, {"s3match": header}))


def load_tensors(path: FilePath, kind: str, version: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and settings of a file of this kind, whose format is no newer than `version`."""
    Path(path).open("rb").close()  # safetensors' own errors for a missing file or a folder do not name it
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["s3match"])
            found, found_version, settings = header["kind"], int(header["version"]), header["settings"]
            arrays = file.get_tensors()
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an s3match {kind} file") from error
    if found != kind:
        raise ValueError(f"{path} is an s3match {found} file, not a {kind} file")
    if found_version > version:
        raise ValueError(f"{path} has {kind} format {found_version}, newer than {version}: upgrade s3match")
    return arrays, settings
