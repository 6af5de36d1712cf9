"""What FlashAttention-3 adds to a call: fp8 inputs, `qv`, chunks and unused tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._spec.options import tensor
from heedful._spec.problem import check_device, check_dtype, check_shape
from heedful.compat import _calls
from heedful.compat._flash.arguments import size
from heedful.compat._flash.packing import Packing, count_sequences, in_use, packing_of, places_of
from heedful.compat._layout import heads_first, tokens_first

Maybe = Tensor | None
FP8 = torch.float8_e4m3fn
_DESCALES = ("q_descale", "k_descale", "v_descale")


class Side(NamedTuple):
    """The queries' or the keys' sequences. Without boundaries the tensor is a batch."""

    boundaries: Maybe = None
    longest: int | None = None
    used: Any = None


_BATCH = Side()


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    qv: Maybe  # its product with the values joins the scores
    descales: tuple[Maybe, Maybe, Maybe]  # [batch, KV heads], for fp8 inputs
    chunk: int
    queries: Side = _BATCH
    keys: Side = _BATCH


def attend(inputs: Inputs, options: dict[str, Any], deterministic: bool = False) -> Result:
    check_inputs(inputs)
    q, k, v = scaled_queries(inputs), widened(inputs.k), widened(inputs.v)
    if inputs.qv is not None:
        q, k = torch.cat([q, inputs.qv], -1), torch.cat([k, v], -1)
    sides = inputs.queries, inputs.keys
    if all(x.boundaries is None and x.used is None for x in sides):
        q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
        out, lse = _calls.attend(q, k, v, in_chunks(inputs, options, k.shape[2]), deterministic)
        return descaled(inputs, tokens_first(out)), lse
    packing = packing_for(q, k, *sides)
    flat_q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    options = in_chunks(inputs, options, packing.max_seqlen_k)
    out, lse = _calls.attend(flat_q, k, v, options, deterministic, packing)
    if q.dim() == 4:
        out = out.unflatten(0, q.shape[:2])
        lse = lse if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return descaled(inputs, out), lse


def packing_for(q: Tensor, k: Tensor, queries: Side, keys: Side) -> Packing:
    """A side that is a batch counts as packed, with its first two dimensions joined."""
    (cu_q, longest_q), (cu_k, longest_k) = _as_packed("q", q, queries), _as_packed("k", k, keys)
    packing = packing_of(cu_q, cu_k, longest_q, longest_k)
    return in_use(packing, q.flatten(0, -3), k.flatten(0, -3), queries.used, keys.used)


def _as_packed(name: str, x: Tensor, side: Side) -> tuple[Tensor, int | None]:
    if side.boundaries is not None:
        return side.boundaries, side.longest
    batch, _, length, _ = heads_first(name, x).shape
    return torch.arange(batch + 1, device=x.device, dtype=torch.int32) * length, length


def check_inputs(inputs: Inputs) -> None:
    """What must hold before the tensors are widened and joined, which would hide it."""
    q, k, v, qv, descales, _, queries, keys = inputs
    for name, x, side in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        if side.boundaries is None:
            heads_first(name, x)
        elif tensor(name, x).dim() != 3:
            raise ValueError(f"{name}: expected [tokens, heads, dim], found shape {list(x.shape)}")
        check_dtype(name, x, (q.dtype,))
    if qv is not None:
        if q.dtype == FP8:
            raise TypeError("qv: expected None with fp8 inputs")
        check_shape("qv", tensor("qv", qv), [(*q.shape[:-1], v.shape[-1])])
        check_shape("k", k, [(*v.shape[:-1], q.shape[-1])])
        check_dtype("qv", qv, (q.dtype,))
        check_device("qv", qv, q.device)
    if q.dtype != FP8:
        return  # FlashAttention-3 reads no descale then, and servers pass them at every dtype
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q: expected a multiple of k's {k.shape[-2]} heads, found {q.shape[-2]}")
    for name, descale in zip(_DESCALES, descales, strict=True):
        if descale is not None:
            check_shape(name, tensor(name, descale), [(count_batch(inputs), k.shape[-2])])
            check_dtype(name, descale, (torch.float32,))
            check_device(name, descale, q.device)


def count_batch(inputs: Inputs) -> int:
    if inputs.queries.boundaries is None:
        return inputs.q.shape[0]
    return count_sequences("cu_seqlens_q", inputs.queries.boundaries, inputs.q)


def widened(x: Tensor) -> Tensor:
    """Every fp8 number is a bfloat16 one."""
    return x.bfloat16() if x.dtype == FP8 else x


def scaled_queries(inputs: Inputs, q: Maybe = None) -> Tensor:
    """They take the keys' descale too, since a page of keys may serve several sequences."""
    return _times(inputs, widened(inputs.q) if q is None else q, inputs.descales[:2])


def descaled(inputs: Inputs, out: Tensor) -> Tensor:
    return _times(inputs, out, inputs.descales[2:])


def _times(inputs: Inputs, x: Tensor, descales: tuple[Maybe, ...]) -> Tensor:
    given = [descale for descale in descales if descale is not None]
    if inputs.q.dtype != FP8 or not given:
        return x
    factors = torch.stack(given).prod(0)
    factors = factors.repeat_interleave(x.shape[-2] // factors.shape[1], 1)
    if (boundaries := inputs.queries.boundaries) is None:
        return (x * factors[:, None, :, None]).to(x.dtype)
    return (x * factors[places_of("cu_seqlens_q", boundaries, x).items, :, None]).to(x.dtype)


def in_chunks(inputs: Inputs, options: dict[str, Any], k_len: int) -> dict[str, Any]:
    """A chunk is a document."""
    if (chunk := size("attention_chunk", inputs.chunk)) == 0:
        return options
    positions = torch.arange(k_len, device=inputs.q.device, dtype=torch.int32)
    return options | {"documents": positions[None] // chunk}
