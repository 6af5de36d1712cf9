"""The private functions of flash-attn 2 that ring attention and flash-attn's tests import."""

import torch
from torch import Tensor

from heedful.compat._flash.passes import KEY_BLOCK
from heedful.compat.flash_attn import _extension
from heedful.compat.flash_attn._extension import Maybe


def _get_block_size_n(
    device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool
) -> int:
    """How many keys share a highest score in `S_dmask`."""
    return KEY_BLOCK


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Maybe,
    return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`(out, lse, S_dmask, rng_state)`, outside autograd's graph."""
    return _extension.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, return_softmax, None,
    )  # fmt: skip


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Maybe = None, return_softmax: bool = False, block_table: Maybe = None,
    leftpad_k: Maybe = None, seqused_k: Maybe = None, zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _extension.varlen_fwd(
        q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal,
        window_size_left, window_size_right, softcap, return_softmax, None, num_splits,
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Maybe,
    dk: Maybe, dv: Maybe, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Maybe,
    deterministic: bool, rng_state: Maybe = None,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may be merged over more keys than `k`."""
    return _extension.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale,
        causal, window_size_left, window_size_right, softcap, deterministic, None, rng_state,
    )[3]  # fmt: skip


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Maybe,
    dk: Maybe, dv: Maybe, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Maybe,
    deterministic: bool, rng_state: Maybe = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    return _extension.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal,
        window_size_left, window_size_right, softcap, deterministic, None, rng_state,
    )[3]  # fmt: skip
