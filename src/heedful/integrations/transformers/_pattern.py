"""A mask that is held as its rule, in memory linear in the length."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._runtime.shapes import is_traced
from heedful._spec import torch_private as private
from heedful._spec.options import Window


class Pattern(NamedTuple):
    """Which keys each query sees. The last query sits at the last live key."""

    window: Window | None = None
    kept: Tensor | None = None  # [batch, keys]: False for padding
    starts: Tensor | None = None  # [batch]: the same, if all the padding is on the left
    lengths: Tensor | None = None  # [batch]: the live keys, if a cache has empty slots after them
    was_empty: bool = False  # then only the queries' own keys are live
    documents: Tensor | None = None  # [batch, queries], where no key is older than the queries

    def spelt_out(self, q_len: int, k_len: int, device: torch.device) -> Tensor:
        """Boolean `[batch or 1, 1, q_len, k_len]`."""
        keys = torch.arange(k_len, device=device)
        stops = k_len if self.lengths is None else self.lengths[:, None, None, None]
        positions = torch.arange(q_len, device=device).view(1, 1, -1, 1) + (stops - q_len)
        left, right = self.window or (None, None)
        visible = keys < (
            torch.zeros_like(positions) + stops if right is None else positions + right + 1
        )
        if left is not None:
            visible = visible & (keys >= positions - left)
        if self.documents is not None:
            of_keys = pad(self.documents, (0, k_len - q_len))
            visible = visible & (self.documents[:, None, :, None] == of_keys[:, None, None])
        return visible if self.kept is None else visible & self.kept[:, None, None]


class PatternMask(Tensor):
    """To anything but our attention function, this is the boolean mask that its pattern stands for.

    A model that computes with it gets the dense mask, which from then on takes the pattern's place.
    """

    __torch_function__ = private.disabled_torch_function  # type: ignore[assignment]

    kept: Tensor | None
    starts: Tensor | None
    lengths: Tensor | None
    documents: Tensor | None
    dense: Tensor | None
    anchor: Tensor  # compilers expect a subclass to hold at least one tensor
    window: Window | None
    was_empty: bool

    def __new__(cls, pattern: Pattern, shape: tuple[int, ...], anchor: Tensor) -> Self:
        mask: Self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.bool, device=anchor.device
        )
        mask.window, mask.kept, mask.starts, mask.lengths, mask.was_empty, mask.documents = pattern
        mask.anchor, mask.dense = anchor, None
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PatternMask({pattern_of(self)}, shape={list(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Window | None, bool]]:
        names = ("anchor", "kept", "starts", "lengths", "documents", "dense")
        return [x for x in names if getattr(self, x) is not None], (self.window, self.was_empty)

    @staticmethod
    def __tensor_unflatten__(
        held: dict[str, Tensor], rest: tuple[Window | None, bool], shape: Any, strides: Any
    ) -> "PatternMask":
        kept, starts, lengths, documents = map(held.get, ("kept", "starts", "lengths", "documents"))
        pattern = Pattern(rest[0], kept, starts, lengths, rest[1], documents)
        mask = PatternMask(pattern, shape, held["anchor"])
        mask.dense = held.get("dense")
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Checkpointing and compilers detach their inputs.
        if op is torch.ops.aten.detach.default and args[0].dense is None:
            return cls(pattern_of(args[0]), args[0].shape, args[0].anchor)
        if op._schema.is_mutable and isinstance(args[0], cls) and is_traced(args[0].anchor):
            raise RuntimeError("compiled code cannot change heedful's mask in place: clone it")
        args, kwargs = private.map_tree_leaves(cls, _dense_of, (args, kwargs or {}))
        return op(*args, **kwargs)


def pattern_of(mask: PatternMask) -> Pattern:
    return Pattern(
        mask.window, mask.kept, mask.starts, mask.lengths, mask.was_empty, mask.documents
    )


def _dense_of(mask: PatternMask) -> Tensor:
    if mask.dense is not None:
        return mask.dense
    dense = pattern_of(mask).spelt_out(mask.shape[2], mask.shape[3], mask.device)
    dense = dense.expand(mask.shape).contiguous()
    if not is_traced(mask.anchor):
        mask.dense = dense  # the model may go on to change it
    return dense
