"""Versioned files of named arrays, written atomically and read without pickle."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FilePath = str | os.PathLike[str]


def check_target(path: FilePath, inputs: Iterable[FilePath | None] = ()) -> None:
    """Raise unless `path` can be written without replacing one of `inputs`."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {target}: it is a folder")
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(f"cannot write {target}: it is not an ordinary file")
    if any(source and Path(source).exists() and target.samefile(source) for source in inputs):
        raise FileExistsError(f"cannot write {target}: it is an input")


@contextmanager
def atomic(path: FilePath) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` only if the block succeeds."""
    check_target(path)
    target = Path(os.path.realpath(path))  # a link stays a link
    temporary = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        yield temporary
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno and str(error.filename or temporary) == str(temporary):
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_version(path: FilePath, kind: str, found: int, known: int) -> None:
    if found > known:
        raise ValueError(f"{path} has {kind} format {found}, newer than {known}: upgrade s3match")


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
            found, found_version, settings = header["kind"], int(header["version"]), dict(header["settings"])
            arrays = file.get_tensors()
    except (safetensors.SafetensorError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an s3match {kind} file") from error
    if found != kind:
        raise ValueError(f"{path} is an s3match {found} file, not a {kind} file")
    check_version(path, kind, found_version, version)
    return arrays, settings
