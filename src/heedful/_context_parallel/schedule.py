"""Which rank holds which tokens, and what it computes at each stop of the ring. No tensors here."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

# For each rank, the stretches of the sequence that it holds, one after the other.
Layout = tuple[tuple[range, ...], ...]

WORTH_MOVING = 0.9  # tokens change ranks only if that leaves less than this share of the time


class Sight(NamedTuple):
    """What bounds the rows of one item of the batch, or with `item` None, of all."""

    item: int | None = None
    prefix: int = 0
    document_starts: tuple[int, ...] = ()  # after the first document's


class Outline(NamedTuple):
    """All that decides who sees whom. It is the same on every rank."""

    lengths: tuple[int, ...]
    left: int | None = None
    right: int | None = None
    sights: tuple[Sight, ...] = (Sight(),)


class Part(NamedTuple):
    """One ordinary attention call, aligned at its own bottom right. No side is negative."""

    items: slice
    rows: slice  # among those that the rank holds
    keys: slice  # among those that are visiting
    offset: int  # in the whole sequence, the first row's position less the first key's
    left: int | None
    right: int | None
    prefix: int | None

    @property
    def is_diagonal(self) -> bool:
        """Each row is in one diagonal part. In all others, rows and keys share no token."""
        return self.offset == 0

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.keys.stop - self.keys.start


class Stop(NamedTuple):
    shift: int  # rank r is visited by the keys of rank r - shift
    parts: tuple[Part, ...]


class Schedule(NamedTuple):
    """One rank's work. All ranks have the same layouts and shifts, and the first shift is 0."""

    given: Layout
    working: Layout
    stops: tuple[Stop, ...]


@functools.lru_cache(maxsize=16)  # a model's layers ask for the same few
def make_schedule(outline: Outline, rank: int) -> Schedule:
    given, zigzag = _slices(outline.lengths), _zigzag(outline.lengths)
    as_given, balanced = _busiest_by_shift(outline, given), _busiest_by_shift(outline, zigzag)
    moves = sum(balanced) < WORTH_MOVING * sum(as_given)
    working, busiest = (zigzag, balanced) if moves else (given, as_given)
    stops = (
        Stop(shift, tuple(_parts(outline, working[rank], working[rank - shift])))
        for shift, work in enumerate(busiest)
        if work > 0 or shift == 0
    )
    return Schedule(given, working, tuple(stops))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def placed(held: tuple[range, ...]) -> Iterator[tuple[range, int]]:
    """Each stretch, with the position that index 0 of the rank's tensors stands for in it."""
    before = 0
    for stretch in held:
        yield stretch, stretch.start - before
        before += len(stretch)


def indices(tokens: range, origin: int) -> slice:
    return slice(tokens.start - origin, tokens.stop - origin)


def _slices(lengths: tuple[int, ...]) -> Layout:
    bounds = itertools.accumulate(lengths, initial=0)
    return tuple((range(*pair),) for pair in itertools.pairwise(bounds))


def _zigzag(lengths: tuple[int, ...]) -> Layout:
    """An early stretch beside a late one: causal rows then see as many keys on every rank."""
    count, total = 2 * len(lengths), sum(lengths)
    stretches = [range(total * n // count, total * (n + 1) // count) for n in range(count)]
    return tuple((stretches[rank], stretches[-1 - rank]) for rank in range(len(lengths)))


def _busiest_by_shift(outline: Outline, layout: Layout) -> list[int]:
    """A stop lasts as long as its busiest rank computes."""
    return [
        max(_work(outline, held, layout[rank - shift]) for rank, held in enumerate(layout))
        for shift in range(len(layout))
    ]


def _work(outline: Outline, held: tuple[range, ...], visiting: tuple[range, ...]) -> int:
    """The visible scores, but for what a prefix adds on the diagonal."""
    total = 0
    for sight, rows, keys in itertools.product(outline.sights, held, visiting):
        if rows == keys:
            inner = (start for start in sight.document_starts if start in rows)
            documents = (range(*x) for x in itertools.pairwise([rows.start, *inner, rows.stop]))
            total += sum(_count_scores(x, x, outline.left, outline.right) for x in documents)
        else:
            total += sum(_count_scores(*block) for block in _blocks(outline, sight, rows, keys))
    return total


def _count_scores(rows: range, keys: range, left: int | None, right: int | None) -> int:
    if not rows or not keys:
        return 0
    corners = (
        0 if left is None else rows[-1] - keys[0] - left,
        0 if right is None else keys[-1] - rows[0] - right,
    )
    return len(rows) * len(keys) - sum(side * (side + 1) // 2 for side in corners if side > 0)


def _parts(
    outline: Outline, held: tuple[range, ...], visiting: tuple[range, ...]
) -> Iterator[Part]:
    pairs = itertools.product(outline.sights, placed(held), placed(visiting))
    for sight, (all_rows, row_origin), (all_keys, key_origin) in pairs:
        items = slice(None) if sight.item is None else slice(sight.item, sight.item + 1)
        for rows, keys, left, right in _blocks(outline, sight, all_rows, all_keys):
            if not rows or not keys:
                continue
            offset, shift = rows.start - keys.start, rows.stop - keys.stop
            yield Part(
                items,
                indices(rows, row_origin),
                indices(keys, key_origin),
                offset,
                None if left is None or rows[-1] - keys[0] <= left else left - shift,
                None if right is None or keys[-1] - rows[0] <= right else right + shift,
                sight.prefix - keys.start if offset == 0 and sight.prefix > keys.start else None,
            )


def _blocks(
    outline: Outline, sight: Sight, rows: range, keys: range
) -> Iterator[tuple[range, range, int | None, int | None]]:
    """Two stretches, trimmed to the rows and keys that meet, with the window between them."""
    left, right = outline.left, outline.right
    if rows == keys:
        yield rows, keys, left, right
        return
    end = max(rows.stop, keys.stop)
    # Only the document at the near end of the keys can reach the rows.
    near = keys.stop - 1 if keys.start < rows.start else keys.start
    starts = sight.document_starts
    place = bisect.bisect_right(starts, near)
    first = starts[place - 1] if place > 0 else 0
    document = range(first, starts[place] if place < len(starts) else end)
    rows, keys = overlap(rows, document), overlap(keys, document)
    yield rows, overlap(keys, range(sight.prefix)), None, None

    keys = overlap(keys, range(sight.prefix, end))
    behind, ahead = (end if side is None else side for side in (left, right))
    seeing = overlap(rows, range(keys.start - ahead, keys.stop + behind))
    seen = overlap(keys, range(rows.start - behind, rows.stop + ahead))
    yield seeing, seen, left, right
