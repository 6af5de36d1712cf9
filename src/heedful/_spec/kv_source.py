"""Where a call's keys and values lie, as flat records that an operator can take."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record", bound=NamedTuple)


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
    # In a packed step all those lie in one item, `[1, heads, tokens, dim]`, from these places on.
    token_starts: Tensor | None = None
    owners: Tensor | None = None  # [tokens]: the sequence that a new token goes to, or -1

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
    # The value is the front of the key. `k` then holds that front, and `v` the key's tail.
    latent: bool = False

    @property
    def sides(self) -> tuple[tuple[str | None, int], tuple[str | None, int]]:
        """The format and width of what `k` holds, and of what `v` does."""
        if self.latent:
            return (self.k_format, self.v_dim), (self.v_format, max(self.dim - self.v_dim, 1))
        return (self.k_format, self.dim), (self.v_format, self.v_dim)

    def split_latent(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The front and the tail. A tensor cannot be empty, so without a tail it is a spare."""
        _, (_, tail) = self.sides
        return keys[..., : self.v_dim], keys[..., -tail:]

    def join_latent(self, front: Tensor, tail: Tensor) -> Tensor:
        return front if self.dim == self.v_dim else torch.cat([front, tail], -1)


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


def rebuilt(record: Record, **changes: Any) -> Record:
    """`_replace` for records that a cache keeps: its result cannot leave torch 2.11's Dynamo."""
    kind: Callable[..., Record] = type(record)
    return kind(**record._asdict() | changes)


def is_front_of(v: Tensor, k: Tensor, may_be_whole: bool = False) -> bool:
    """Whether `v` is `k[..., :n]`. A traced tensor has no address to tell by."""
    are_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in (k, v))
    if torch.compiler.is_compiling() or not are_plain or k.is_meta:
        return False
    if v.shape[-1] >= k.shape[-1] + may_be_whole or v.stride() != k.stride():
        return False
    try:
        return v.data_ptr() == k.data_ptr()
    except RuntimeError:  # under `torch.func`
        return False
