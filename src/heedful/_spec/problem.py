"""A checked call: its sizes, and the layout of its results."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import FLOATS, INTEGERS, TENSOR_OPTIONS, Tensors, Variant

if TYPE_CHECKING:
    from heedful._spec.gradients import Request

DEBUG = os.environ.get("HEEDFUL_DEBUG") == "1"


@dataclass(frozen=True)
class Problem:
    """For packed sequences, `q_len` and `k_len` are the stated maximum lengths.

    Over a cache, `k` and `v` are its data tensors and `k_len` is its capacity.
    """

    tensors: Tensors
    variant: Variant
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    k_len: int
    dim: int
    v_dim: int
    through_operator: bool = False
    cache: tuple[Store, Reading] | None = None
    needs_formula: bool = False  # under a transform that the fused passes have no rule for
    resident: bool = False  # the cache is on a Vulkan device, and `k` and `v` only give its sizes
    tokens_first: bool = False  # the caller would otherwise copy the output into that order
    forward_only: bool = False  # though it takes the training pass, for its dropout
    request: "Request | None" = None  # of a backward pass

    @property
    def packed(self) -> bool:
        return self.tensors.cu_seqlens_q is not None

    @property
    def is_step(self) -> bool:
        """Whether the queries are packed, over a cache."""
        return self.store.token_starts is not None

    @property
    def deterministic(self) -> bool:
        return self.request is not None and self.request.deterministic

    @property
    def rare_options(self) -> list[str]:
        """Those of the call's options that not every back end has, by their public names."""
        tensors, variant = self.tensors, self.variant
        given = {
            "indices": tensors.indices is not None,
            "tree": tensors.tree is not None,
            "score_mod or mask_mod": variant.mods is not None,
            "precision": variant.precision is not None,
            "invariant": variant.invariant,
            "latent cache": self.reading.latent,
            "packed step": self.is_step,
            "engine's fp8 pool": self.reading.k_format == "fp8-static",
        }
        return [name for name, is_given in given.items() if is_given]

    @property
    def store(self) -> Store:
        return Store() if self.cache is None else self.cache[0]

    @property
    def reading(self) -> Reading:
        """Plain keys and values are a cache whose slots are all live."""
        return Reading(self.k_len, self.dim, self.v_dim) if self.cache is None else self.cache[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors.q.dtype

    @property
    def device(self) -> torch.device:
        return self.tensors.q.device

    @property
    def scale(self) -> float:
        return default_scale(self.dim) if self.variant.scale is None else self.variant.scale

    @property
    def trains(self) -> bool:
        """Whether it takes the forward pass that saves statistics."""
        return self.cache is None and (self.variant.dropout > 0 or needs_gradients(self.tensors))

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.q_len, self.k_len) or any(
            x.numel() == 0 for x in self.tensors.qkv
        )


def default_scale(dim: int) -> float:
    return float(max(dim, 1) ** -0.5)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores, sums and `lse`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    if private.is_forward_mode():
        return True
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def output_layout(
    q: Tensor, v_dim: int, heads: int | None = None, tokens_first: bool = False
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shape and strides. Heads and tokens keep the query's order, which saves models a copy."""
    width, heads = v_dim or 1, q.shape[1] if heads is None else heads
    if q.dim() == 3:
        return (q.shape[0], heads, v_dim), (heads * width, width, 1)
    batch, _, length, _ = q.shape
    tokens_first = tokens_first or has_tokens_first(q)
    inner = (width, heads * width) if tokens_first else (length * width, width)
    return (batch, heads, length, v_dim), (heads * length * width, *inner, 1)


def has_tokens_first(q: Tensor) -> bool:
    return q.dim() == 4 and q.stride(1) < q.stride(2)


def lse_shape(q: Tensor) -> tuple[int, ...]:
    return (q.shape[1], q.shape[0]) if q.dim() == 3 else tuple(q.shape[:3])


def check_call(tensors: Tensors, variant: Variant) -> Problem:
    """Check everything that can be known without reading the tensors' values."""
    _check_inputs(tensors)
    q, k, v = tensors.qkv
    if tensors.cu_seqlens_q is None or tensors.cu_seqlens_k is None:
        batch, q_len, k_len = q.shape[0], q.shape[2], k.shape[2]
    else:
        batch = _count_sequences(tensors.cu_seqlens_q, tensors.cu_seqlens_k)
        q_len, k_len = variant.max_seqlen_q, variant.max_seqlen_k
    sizes = (batch, q.shape[1], k.shape[1], q_len, k_len, q.shape[-1], v.shape[-1])
    problem = Problem(tensors, variant, *sizes, needs_formula=private.is_forward_mode())
    check_options(problem)
    return problem


def check_boundaries(tensors: Tensors, variant: Variant) -> None:
    """Check packed sequences' boundaries. This reads them, so on a GPU it waits."""
    sides = (
        ("q", tensors.cu_seqlens_q, len(tensors.q), variant.max_seqlen_q),
        ("k", tensors.cu_seqlens_k, len(tensors.k), variant.max_seqlen_k),
    )
    for side, boundaries, tokens, stated_maximum in sides:
        if boundaries is not None:
            check_side(side, boundaries.tolist(), tokens, stated_maximum)


def check_side(side: str, boundaries: Sequence[int], tokens: int, stated_maximum: int) -> None:
    previous = 0
    for place, boundary in enumerate(boundaries):
        if not previous <= boundary <= tokens:
            raise ValueError(
                f"cu_seqlens_{side}: expected boundaries that rise within the {tokens} tokens "
                f"of {side}, found {boundary} at index {place}"
            )
        if place > 0 and boundary - previous > stated_maximum:
            raise ValueError(
                f"max_seqlen_{side}: expected at least {boundary - previous}, the length of "
                f"sequence {place - 1}, found {stated_maximum}"
            )
        previous = boundary


def check_parts(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    """Check the arguments of `merge`."""
    if not outputs or len(lses) != len(outputs):
        raise ValueError(
            "outputs and lses: expected the same number of parts, at least one, "
            f"found {len(outputs)} and {len(lses)}"
        )
    first = outputs[0]
    check_dtype("outputs", first, FLOATS)
    if first.dim() not in (3, 4):
        raise ValueError(
            "outputs: expected [batch, heads, length, dim] or [tokens, heads, dim], "
            f"found shape {list(first.shape)}"
        )
    for name, parts, shape, dtypes in (
        ("outputs", outputs, first.shape, (first.dtype,)),
        ("lses", lses, lse_shape(first), (torch.float32, torch.float64)),
    ):
        for place, part in enumerate(parts):
            check_shape(f"{name}[{place}]", part, [shape])
            check_dtype(f"{name}[{place}]", part, dtypes)
            check_device(f"{name}[{place}]", part, first.device)


def _check_inputs(tensors: Tensors) -> None:
    q, k, v = tensors.qkv
    packed = tensors.cu_seqlens_q is not None
    rank, layout = (3, "[tokens, heads, dim]") if packed else (4, "[batch, heads, length, dim]")
    check_dtype("q", q, FLOATS)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_dtype(name, x, (q.dtype,))
        if x.dim() != rank:
            raise ValueError(f"{name}: expected {layout}, found shape {list(x.shape)}")
    for name, option in zip(tensors._fields, tensors, strict=True):
        if option is not None:
            check_device(name, option, q.device)
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k: expected q's head dim, {q.shape[-1]}, found {k.shape[-1]}")
    if not packed and k.shape[0] != q.shape[0]:
        raise ValueError(f"k: expected q's batch size, {q.shape[0]}, found {k.shape[0]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v: expected k's shape up to the head dim, {list(k.shape[:-1])}, "
            f"found {list(v.shape[:-1])}"
        )
    check_head_counts("k", q.shape[1], k.shape[1])


def check_head_counts(name: str, heads: int, kv_heads: int) -> None:
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"{name}: expected a number of heads that divides the query's {heads}, found {kv_heads}"
        )


def _count_sequences(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> int:
    for name, boundaries in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_dtype(name, boundaries, (torch.int32, torch.int64))
        if boundaries.dim() != 1 or boundaries.shape[0] == 0:
            raise ValueError(f"{name}: expected shape [batch + 1], found {list(boundaries.shape)}")
    check_shape("cu_seqlens_k", cu_seqlens_k, [cu_seqlens_q.shape])
    return cu_seqlens_q.shape[0] - 1


def check_options(problem: Problem) -> None:
    for name, (dtypes, shapes) in TENSOR_OPTIONS.items():
        if (x := getattr(problem.tensors, name)) is not None:
            check_dtype(name, x, dtypes)
            sizes = [[getattr(problem, n) if isinstance(n, str) else n for n in x] for x in shapes]
            check_shape(name, x, sizes)
    if (mask := problem.tensors.mask) is not None:
        check_mask("mask", mask, (problem.batch, problem.heads, problem.q_len, problem.k_len))
    if (indices := problem.tensors.indices) is not None:
        check_indices(indices, problem.tensors.q, problem.kv_heads)
    _check_combination(problem.tensors, problem.variant)


def _check_combination(tensors: Tensors, variant: Variant) -> None:
    others = {"dropout": variant.dropout or None, "indices": tensors.indices, "tree": tensors.tree}
    for name, given in others.items():
        if variant.invariant and given is not None:
            raise UnsupportedError(f"invariant=True takes no {name}")
    if tensors.tree is not None and variant.right != 0:
        raise ValueError("tree: expected causal=True with a tree, found causal=False")
    if tensors.tree is not None and tensors.documents is not None:
        raise UnsupportedError("a call with a tree takes no documents")


def check_indices(indices: Tensor, q: Tensor, kv_heads: int) -> None:
    check_dtype("indices", indices, INTEGERS[:2])
    chosen = indices.shape[-1:] or (1,)
    shapes = [(q.shape[0], heads, *q.shape[2:-1], *chosen) for heads in (1, kv_heads)]
    check_shape("indices", indices, shapes)


def check_mask(name: str, mask: Tensor, scores: Sequence[int]) -> None:
    check_dtype(name, mask, (torch.bool, *FLOATS))
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{name}: expected a shape that broadcasts to {list(scores)}, found {list(mask.shape)}"
        )


def check_dtype(name: str, x: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if x.dtype not in dtypes:
        raise TypeError(f"{name}: expected {' or '.join(map(str, dtypes))}, found {x.dtype}")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name}: expected device {device}, found {x.device}")


def check_shape(name: str, x: Tensor, shapes: Sequence[Sequence[int]]) -> None:
    if not any(len(shape) == x.dim() and tuple(x.shape) == tuple(shape) for shape in shapes):
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name}: expected shape {expected}, found {list(x.shape)}")
