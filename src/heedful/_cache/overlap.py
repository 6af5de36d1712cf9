"""Whether tensors that are to be written share memory. Views that only interleave do not."""

import functools
from collections import Counter

from torch import Tensor

Axes = tuple[tuple[int, int], ...]  # sizes and strides


def check_apart(names: tuple[str, str], k: Tensor, v: Tensor) -> None:
    """For tensors of one dtype."""
    distance = (v.data_ptr() - k.data_ptr()) // k.itemsize
    if complaint := _complaint(names, k.shape, k.stride(), v.shape, v.stride(), distance):
        raise ValueError(complaint)


@functools.lru_cache(1024)
def _complaint(
    names: tuple[str, str], k_shape: tuple[int, ...], k_strides: tuple[int, ...],
    v_shape: tuple[int, ...], v_strides: tuple[int, ...], distance: int,
) -> str | None:  # fmt: skip
    if 0 in k_shape or 0 in v_shape:
        return None
    k, v = (
        tuple((size, stride) for size, stride in zip(*layout, strict=True) if size > 1)
        for layout in ((k_shape, k_strides), (v_shape, v_strides))
    )
    for name, axes in zip(names, (k, v), strict=True):
        if _overlaps_itself(axes):
            return f"{name}: expected a place of its own for each entry, so that it can be written"
    if _overlap(k, v, distance):
        return f"{names[1]}: expected memory of its own to write to, found that of {names[0]}"
    return None


def _overlaps_itself(axes: Axes) -> bool:
    """Two entries first differ along some axis by a step or more, and then in any way."""
    return any(
        _overlap(axes[place + 1 :], ((size - 1, stride), *axes[place + 1 :]), stride)
        for place, (size, stride) in enumerate(axes)
    )


def _overlap(first: Axes, second: Axes, distance: int) -> bool:
    """`second` starts so many entries after `first`."""
    most: Counter[int] = Counter()
    least: Counter[int] = Counter()
    for size, stride in first:
        most[stride] += size - 1
    for size, stride in second:
        least[stride] -= size - 1
    strides = sorted({*most, *least} - {0}, reverse=True)
    return _reaches([(x, least[x], most[x]) for x in strides], distance)


def _reaches(steps: list[tuple[int, int, int]], distance: int) -> bool:
    """Whether some numbers of steps, each of (its length, the fewest, the most), add up to it."""
    if not steps:
        return distance == 0
    (stride, least, most), *rest = steps
    below, above = (sum(step[0] * step[side] for step in rest) for side in (1, 2))
    first, last = (
        max(least, -((above - distance) // stride)),
        min(most, (distance - below) // stride),
    )
    return any(_reaches(rest, distance - n * stride) for n in range(first, last + 1))
