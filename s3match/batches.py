"""Between lists of images or pairs and the padded batches that tensor code takes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, islice

import torch
import torch.nn.functional as F
from torch import Tensor

SLOT_MULTIPLE = 64  # sizes are rounded up to it, so that they divide into groups, and few sizes occur


def whole_slots(count: int) -> int:
    return -(-max(1, count) // SLOT_MULTIPLE) * SLOT_MULTIPLE


def stack(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
    """(P, slots, ...) from P tensors of any length. It may share the memory of a single one."""
    slots = whole_slots(max(map(len, tensors)))
    padded = [
        x if len(x) == slots else F.pad(x, (0, 0) * (x.ndim - 1) + (0, slots - len(x)), value=fill) for x in tensors
    ]
    return padded[0][None] if len(padded) == 1 else torch.stack(padded)


def join[Fields: tuple[Tensor, ...]](rows: Sequence[Fields]) -> Fields:
    """One named tuple of batches, padded with zeros, from one for each pair."""
    return type(rows[0])(*map(stack, zip(*rows, strict=True)))


def split[Fields: tuple[Tensor, ...]](batch: Fields) -> list[Fields]:
    return [type(batch)(*row) for row in zip(*(values.unbind() for values in batch), strict=True)]


def in_groups[Item, Result](
    run: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], keys: Sequence[Hashable]
) -> list[Result]:
    """The result for each item, from one call of `run` for all that share a key."""
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    results = {key: iter(run(group)) for key, group in groups.items()}
    return [next(results[key]) for key in keys]


def revise[Item](
    run: Callable[[list[Item]], Sequence[Item]], items: Sequence[Item], chosen: Sequence[bool]
) -> list[Item]:
    """`items`, with the chosen ones replaced by one call of `run`."""
    wanted = [item for item, flag in zip(items, chosen, strict=True) if flag]
    results = iter(run(wanted) if wanted else ())
    return [next(results) if flag else item for item, flag in zip(items, chosen, strict=True)]


def nested[Item, Result](
    run: Callable[[list[Item]], Sequence[Result]], lists: Sequence[Sequence[Item]]
) -> list[list[Result]]:
    """The results for lists of items, from one call of `run`."""
    results = iter(run(list(chain.from_iterable(lists))) if any(lists) else ())
    return [list(islice(results, len(items))) for items in lists]
