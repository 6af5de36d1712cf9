"""The entry points of flash-attn 2's compiled module. Given buffers are filled and returned."""

from typing import Any

from torch import Tensor

from heedful._spec.problem import check_shape
from heedful.compat._flash import caches, passes
from heedful.compat._flash.arguments import options_of, plain, size, switch
from heedful.compat._flash.packing import PARTS, Packing, in_use, packing_of

Maybe = Tensor | None


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Maybe, alibi_slopes: Maybe, dropout_p: float,
    softmax_scale: float, causal: bool, left: int, right: int, softcap: float,
    return_softmax: bool, generator: None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`(out, lse, S_dmask, rng_state)`."""
    options = _options(
        alibi_slopes, dropout_p, softmax_scale, causal, left, right, softcap, generator
    )
    return _forward(passes.call_of(q, k, v, options, None), out, return_softmax)


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Maybe, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    seqused_k: Maybe, leftpad_k: Maybe, block_table: Maybe, alibi_slopes: Maybe, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, zero_tensors: bool, causal: bool,
    left: int, right: int, softcap: float, return_softmax: bool, generator: None,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Tokens outside every sequence always give zeros, as `zero_tensors` asks."""
    options = _options(
        alibi_slopes, dropout_p, softmax_scale, causal, left, right, softcap, generator
    )
    given = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        found, lse = caches.attend_pages(
            q, k, v, given, block_table, options | {"return_lse": True}, seqused_k, leftpad_k,
            num_splits,
        )  # fmt: skip
        assert lse is not None
        return passes.into("out", out, found), lse, q.new_empty(0), passes.no_state(q)
    if size("num_splits", num_splits) > 1:
        raise ValueError(f"num_splits: expected 0 or 1 without a block_table, found {num_splits}")
    packing = in_use(given, q, k, None, seqused_k, leftpad_k)
    if packing is not given and options["dropout"]:
        # The backward pass is not told of them, so it would drop other weights.
        raise ValueError("dropout_p: expected 0 with seqused_k or leftpad_k")
    if packing is not given and alibi_slopes is not None and alibi_slopes.dim() == 2:
        check_shape("alibi_slopes", alibi_slopes, [(cu_seqlens_q.shape[0] - 1, q.shape[1])])
        options["alibi"] = alibi_slopes.repeat_interleave(PARTS, 0)
    return _forward(passes.call_of(q, k, v, options, packing), out, return_softmax)


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Maybe,
    dk: Maybe, dv: Maybe, alibi_slopes: Maybe, dropout_p: float, softmax_scale: float,
    causal: bool, left: int, right: int, softcap: float, deterministic: bool, generator: None,
    rng_state: Maybe, packing: Packing | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`(dq, dk, dv, softmax_d)`."""
    options = _options(
        alibi_slopes, dropout_p, softmax_scale, causal, left, right, softcap, generator
    )
    call = passes.call_of(q, k, v, options, packing)
    deterministic = switch("deterministic", deterministic)
    return passes.backward(call, dout, out, softmax_lse, rng_state, (dq, dk, dv), deterministic)


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Maybe,
    dk: Maybe, dv: Maybe, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, alibi_slopes: Maybe,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float,
    zero_tensors: bool, causal: bool, left: int, right: int, softcap: float, deterministic: bool,
    generator: None, rng_state: Maybe,
) -> tuple[Tensor, ...]:  # fmt: skip
    return bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale,
        causal, left, right, softcap, deterministic, generator, rng_state,
        packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
    )  # fmt: skip


def _options(
    alibi: Maybe, dropout_p: float, scale: float, causal: bool, left: int, right: int,
    softcap: float, generator: object,
) -> dict[str, Any]:  # fmt: skip
    if generator is not None:
        raise TypeError(f"generator: expected None, found {type(generator).__name__}")
    options = options_of(scale, causal, (left, right), softcap, alibi)
    return options | {"dropout": plain("dropout_p", dropout_p)}


def _forward(call: passes.Call, out: Maybe, return_softmax: bool) -> tuple[Tensor, ...]:
    found, lse, state = passes.forward(call)
    weights = found.new_empty(0)
    if switch("return_softmax", return_softmax) and call[1].dropout > 0:
        weights = passes.dropped_weights(call, state.int())
    return passes.into("out", out, found), lse, weights, state
