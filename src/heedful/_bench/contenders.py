"""Each contender's way to compute a case. Masks are built beforehand and not timed."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

from heedful._api import attention
from heedful._bench.suites import Case
from heedful._sdpa import scaled_dot_product_attention

Call = Callable[[], Tensor]


def _heedful(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if case.as_mask:
        mask = case.dense_mask(q.device)
        return lambda: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return functools.partial(attention, q, k, v, **case.options(q.device))


def _sdpa(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if case.softcap:
        raise NotImplementedError("SDPA has no softcap")
    grouped = case.heads != case.kv_heads
    if not case.as_mask and case.variant in ("none", "causal"):
        return lambda: pytorch_sdpa(q, k, v, is_causal=case.causal, enable_gqa=grouped)
    mask = case.dense_mask(q.device)
    if case.alibi:
        tokens = torch.arange(case.length, device=q.device)
        bias = case.slopes(q.device)[:, None, None] * (tokens - tokens[:, None])
        mask = bias.masked_fill(~mask, -math.inf).to(q.dtype)[None]
    return lambda: pytorch_sdpa(q, k, v, mask, enable_gqa=grouped)


def _forced_sdpa(backend: SDPBackend, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    call = _sdpa(case, q, k, v)

    def forced() -> Tensor:
        with sdpa_kernel(backend):
            return call()

    return forced


def _flex(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    keeps, heads, cap = case.keeper(q.device), case.heads, case.softcap

    def change(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if cap:
            return cap * torch.tanh(score / cap)
        return score + (key - row) * torch.exp2(-8 * (head + 1) / heads)

    blocks = create_block_mask(
        lambda batch, head, row, key: keeps(row, key),
        None,
        None,
        case.length,
        case.length,
        q.device,
    )
    torch.compiler.reset()  # past a few recompilations it would silently run unfused
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False)
    score_mod = change if cap or case.alibi else None
    return lambda: compiled(q, k, v, score_mod, blocks, enable_gqa=True)


CONTENDERS: dict[str, Callable[[Case, Tensor, Tensor, Tensor], Call]] = {
    "heedful": _heedful,
    "sdpa": _sdpa,
    "cudnn": functools.partial(_forced_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(_forced_sdpa, SDPBackend.FLASH_ATTENTION),
    "flex": _flex,
}
