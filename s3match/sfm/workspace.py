"""The output folder: one run at a time, a cache, and results that appear whole and replace only our own."""

import hashlib
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from s3match.sfm.photos import file_digest

CACHE = "s3match-cache"


@dataclass(frozen=True)
class Workspace:
    root: Path
    overwrite: bool

    @property
    def cache(self) -> Path:
        return self.root / CACHE

    @property
    def staging(self) -> Path:
        """For unfinished results. It is emptied when a run starts and ends."""
        return self.cache / "staging"

    def is_free(self, name: str) -> bool:
        """Whether nothing is there, or only what an earlier run wrote."""
        path = self.root / name
        empty = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        return not path.is_symlink() and (empty or self._receipt(path).exists())

    def claim(self, names: Sequence[str]) -> None:
        for name in names:
            if not self.overwrite and not self.is_free(name):
                raise FileExistsError(
                    f"{self.root / name} was not written by s3match, or has been changed since: "
                    "choose another output folder, or allow --overwrite"
                )

    def publish(self, names: Sequence[str]) -> None:
        """Move these files and folders from `staging` into place."""
        self.claim(names)
        for name in names:
            self._receipt(self.staging / name).touch()
        for name in names:
            target = self.root / name
            if target.is_dir() or (self.staging / name).is_dir() and (target.exists() or target.is_symlink()):
                target.rename(self.staging / f"old-{name}")
            (self.staging / name).replace(target)

    def _receipt(self, path: Path) -> Path:
        """An empty file whose name records that we wrote this content."""
        return self.cache / "written" / _content_digest(path)


@contextmanager
def open_workspace(root: Path, overwrite: bool) -> Iterator[Workspace]:
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file, but the output is a folder")
    workspace = Workspace(root.absolute(), overwrite)
    (workspace.cache / "written").mkdir(parents=True, exist_ok=True)
    lock = FileLock(workspace.cache / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"another s3match run is using {root}: wait for it, or choose another folder") from None
    try:
        shutil.rmtree(workspace.staging, ignore_errors=True)
        for unfinished in workspace.cache.glob("*/*/.*"):
            unfinished.unlink()
        workspace.staging.mkdir()
        yield workspace
    finally:
        shutil.rmtree(workspace.staging, ignore_errors=True)
        lock.release()


def _content_digest(path: Path) -> str:
    digest = hashlib.sha256()
    if path.is_dir():
        for file in sorted(file for file in path.rglob("*") if file.is_file()):
            digest.update(bytes(file.relative_to(path)) + file_digest(file).encode())
    elif path.suffix == ".db":
        # COLMAP changes a database's bytes merely by opening it, so its rows count.
        try:
            with closing(sqlite3.connect(path)) as database:
                for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name"):
                    for row in database.execute('SELECT * FROM "{}"'.format(table.replace('"', '""'))):
                        for value in row:
                            digest.update(value if isinstance(value, bytes) else repr(value).encode())
        except sqlite3.DatabaseError:
            return file_digest(path)
    else:
        return file_digest(path)
    return digest.hexdigest()
