"""The user's text files: lists of pairs, and known intrinsics."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

_SEPARATOR = re.compile(r"[\s,;|]+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_INTRINSICS = "`fx fy cx cy`, `fx fy cx cy k1 k2 p1 p2` or the 9 numbers of K"


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Where each line that holds data is, and its text."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    for number, line in enumerate(text.splitlines(), 1):
        if _SEPARATOR.sub("", line).strip('"') and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}", line


def _plain(name: str) -> str:
    """A name without what editors and operating systems add to it."""
    name = name.strip().strip(",;| \t").strip("\"'").strip()
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _splits(line: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a line in two. Names may hold separators, so only the known names tell which is meant."""
    for separator in _SEPARATOR.finditer(line + " "):
        yield line[: separator.start()], line[separator.end() :]


def _numbers(text: str) -> list[float] | None:
    fields = [field for part in _SEPARATOR.split(text) if (field := part.strip("\"'[]"))]
    return list(map(float, fields)) if all(map(_NUMBER.fullmatch, fields)) else None


def read_pairs(path: Path, names: Collection[str]) -> list[tuple[str, str]]:
    """Two of `names` on each line. Numbers after them are ignored."""
    known, pairs = {_plain(name): name for name in names}, []
    for where, line in _lines(path):
        readings = {
            (known[_plain(a)], known[_plain(b)])
            for a, rest in _splits(line)
            if _plain(a) in known
            for b, numbers in _splits(rest)
            if _plain(b) in known and _numbers(numbers) is not None
        }
        if len(readings) != 1:
            fault = "can be read as several pairs" if readings else "is not the names of two images in the folder"
            raise ValueError(f"{where}: {line.strip()[:200]!r} {fault}")
        pairs.append(readings.pop())
    if not pairs:
        raise ValueError(f"{path} lists no pairs")
    return pairs


def read_intrinsics(path: Path, names: Sequence[str]) -> dict[str, tuple[float, ...]]:
    """(fx, fy, cx, cy), perhaps with (k1, k2, p1, p2), by name.

    Each line has a name or a pattern and then the numbers, and later lines win. Numbers alone apply to all images.
    """
    lines, known = list(_lines(path)), {_plain(name): name for name in names}
    if _numbers(" ".join(line for _, line in lines)) is not None:
        return dict.fromkeys(names, _intrinsics([line for _, line in lines], str(path)))
    found: dict[str, tuple[float, ...]] = {}
    for where, line in lines:
        start, rest = next((a, b) for a, b in _splits(line) if _numbers(b) is not None)
        pattern = _plain(start)
        meant = [known[pattern]] if pattern in known else [known[n] for n in known if fnmatchcase(n, pattern)]
        if not meant:
            fault = "names no image, or holds a value that is not a number"
            raise ValueError(f"{where}: {pattern[:200]!r} {fault}; a line is a name and then {_INTRINSICS}")
        found |= dict.fromkeys(meant, _intrinsics([rest], where))
    return found


def _intrinsics(lines: Sequence[str], where: str) -> tuple[float, ...]:
    if any(re.search(r"\d,\d", line) and re.search(r"\d\"?[\s;|]+\"?[-\d]|\"-?\d+,\d+\"", line) for line in lines):
        raise ValueError(f"{where}: write decimals with a point, and no comma inside a number")
    numbers = _numbers(" ".join(lines)) or []
    if len(numbers) == 9 and [numbers[index] for index in (1, 3, 6, 7, 8)] == [0, 0, 0, 0, 1]:
        numbers = [numbers[index] for index in (0, 4, 2, 5)]
    if len(numbers) not in (4, 8) or not np.isfinite(numbers).all():
        raise ValueError(f"{where}: expected {_INTRINSICS} without skew, and found {len(numbers)} other numbers")
    if min(numbers[:2]) <= 0 or not 0.5 <= numbers[0] / numbers[1] <= 2:
        raise ValueError(f"{where}: {numbers[0]:g} and {numbers[1]:g} are not the two focal lengths of a camera")
    return tuple(numbers)
