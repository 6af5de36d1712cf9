"""Where a call's keys and values lie, as flat records that an operator can take."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """Keys or values, by `[item or page, head, slot, ...]`."""

    data: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None


class Store(NamedTuple):
    """What goes with a cache's two data tensors, which travel as a call's `k` and `v`."""

    k_scales: Tensor | None = None
    k_offsets: Tensor | None = None
    v_scales: Tensor | None = None
    v_offsets: Tensor | None = None
    lengths: Tensor | None = None  # [batch]; without them every slot is live
    page_table: Tensor | None = None  # [items, pages of an item]
    # [batch]: the sequences that lost a token. With it, an append advances the lengths.
    overflowed: Tensor | None = None
    centres: Tensor | None = None  # [items, heads, entries, dim], as `_cache.centres` says
    items: Tensor | None = None  # [batch]: each sequence's item, if that is not its own number
    starts: Tensor | None = None  # [batch]: the first live slot
    counts: Tensor | None = None  # [batch]: how many of the new tokens or queries are real

    def sides(self, k: Tensor, v: Tensor) -> tuple[Rows, Rows]:
        return Rows(k, self.k_scales, self.k_offsets), Rows(v, self.v_scales, self.v_offsets)

    def first_slots(self, count: int) -> "Store":
        """To go with data that was cut to so many tokens."""
        scales = (None if x is None else x[:, :, :count] for x in self[:4])
        return Store._make((*scales, *self[4:]))


# The fields that belong to a cache. The others belong to one call.
HELD = Store._fields[: Store._fields.index("items")]


class Reading(NamedTuple):
    """What a store holds, and how to read it."""

    capacity: int
    dim: int
    v_dim: int
    k_format: str | None = None  # names in `FORMATS`
    v_format: str | None = None
    added: int = 0  # to every length
    least_length: int = 0  # before that
    splits: int = 0  # above 0, the keys are cut into so many parts
    # Return the parts in place of `lse`: [batch, splits, heads, (sums, top score, total weight)].
    keeps_parts: bool = False
    latent: bool = False

    @property
    def sides(self) -> tuple[tuple[str | None, int], tuple[str | None, int]]:
        return (self.k_format, self.dim), (self.v_format, self.v_dim)


class Addition(NamedTuple):
    """New tokens, which go after the lengths."""

    k: Tensor
    v: Tensor
    free: Tensor | None = None  # a stack of pages, if the cache hands them out
    free_count: Tensor | None = None
    # int64 [batch, RECEIPT_COLUMNS]. An append fills in the first before it changes a length, and
    # marks the second as VOID, so the first tells what to undo however early a call has failed.
    receipt: Tensor | None = None
    next_receipt: Tensor | None = None


# A receipt's row holds a state, the length before, and two numbers that the kernels pass on.
RECEIPT_COLUMNS = 4
VOID, WAS_SOUND, HAD_OVERFLOWED = range(3)
Cache = tuple[Store, Reading]
