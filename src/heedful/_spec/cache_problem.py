"""The checks on calls that read or write a cache."""

from collections.abc import Sequence

from torch import Tensor

from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Addition, Cache, Store
from heedful._spec.options import FLOATS, INTEGERS, Tensors, Variant, check_are_tensors, tensor
from heedful._spec.problem import (
    Problem,
    check_device,
    check_dtype,
    check_options,
    check_shape,
    needs_gradients,
)


def check_cached_call(tensors: Tensors, variant: Variant, cache: Cache) -> Problem:
    """A quantized cache takes queries in any dtype: only its scales have one."""
    check_are_tensors(tensors)
    store, reading = cache
    q, k = tensors.q, tensors.k
    batch, kv_heads = _count_sequences(k, store), k.shape[1]
    is_step = store.token_starts is not None
    _check_tokens("q", q, k, 1 if is_step else batch, reading.dim)
    if reading.k_format is None:
        check_dtype("q", q, (k.dtype,))
    if kv_heads == 0 or q.shape[1] % kv_heads:
        raise ValueError(
            f"q: expected a multiple of the cache's {kv_heads} heads, found {q.shape[1]}"
        )
    for name, x in zip(tensors._fields, tensors, strict=True):
        if x is not None:
            check_device(name, x, k.device)
    q_len = variant.max_seqlen_q if is_step else q.shape[2]
    sizes = (batch, q.shape[1], kv_heads, q_len, reading.capacity, reading.dim, reading.v_dim)
    problem = Problem(tensors, variant, *sizes, cache=cache)
    check_options(problem)
    refuse_gradients(tensors)
    return problem


def check_addition(k: Tensor, v: Tensor, cache: Cache, new: Addition) -> Problem:
    """The problem has the new keys as its queries."""
    store, reading = cache
    batch, heads = _count_sequences(k, store), k.shape[1]
    items = batch if store.token_starts is None else 1
    dtype = (k if store.k_scales is None else store.k_scales).dtype
    for name, x, (form, dim) in zip("kv", (new.k, new.v), reading.sides, strict=True):
        _check_tokens(name, tensor(name, x), k, items, dim)
        check_shape(name, x, [(items, heads, new.k.shape[2], dim)])
        check_dtype(name, x, FLOATS if form == "fp8-static" else (dtype,))
    refuse_gradients((k, v, new.k, new.v))
    sizes = (batch, heads, heads, new.k.shape[2], reading.capacity, reading.dim, reading.v_dim)
    return Problem(Tensors(new.k, k, v), Variant(), *sizes, cache=cache)


def refuse_gradients(tensors: Sequence[Tensor | None]) -> None:
    if needs_gradients(tensors):
        raise UnsupportedError(
            "a cache carries no gradients, and an input requires them: use torch.no_grad()"
        )


def check_index(name: str, x: object, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Check a tensor of lengths, rows or pages that goes with the cache tensor `like`."""
    index = tensor(name, x)
    check_dtype(name, index, INTEGERS[:2])
    check_shape(name, index, [shape])
    check_device(name, index, like.device)
    return index


def check_page_table(name: str, x: object, like: Tensor, batch: int | None = None) -> Tensor:
    table = tensor(name, x)
    if table.dim() != 2 or table.shape[1] == 0 or (table.shape[1] > 1 and table.stride(1) != 1):
        raise ValueError(
            f"{name}: expected [batch, pages of a row] with contiguous rows, "
            f"found shape {list(table.shape)} and strides {table.stride()}"
        )
    return check_index(name, table, (len(table) if batch is None else batch, table.shape[1]), like)


def _count_sequences(k: Tensor, store: Store) -> int:
    return (k if store.lengths is None else store.lengths).shape[0]


def _check_tokens(name: str, x: Tensor, like: Tensor, batch: int, dim: int) -> None:
    check_device(name, x, like.device)
    if x.dim() != 4 or x.shape[0] != batch or x.shape[3] != dim:
        raise ValueError(
            f"{name}: expected [batch, heads, length, dim] with the cache's batch size, {batch}, "
            f"and head dim, {dim}, found shape {list(x.shape)}"
        )
