"""Each provider's way to compute a case. Masks are built beforehand and not timed.

A provider that cannot express a case raises `NotImplementedError`.
"""

import functools
import importlib
import math
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import heedful
from heedful._api.functions import attention
from heedful._api.sdpa import scaled_dot_product_attention
from heedful._dispatch.choice import BACKENDS, use_backend
from heedful._tools.bench import peers
from heedful._tools.bench.cases import Case

Call = Callable[[], Tensor]
Contender = Callable[[Case, Tensor, Tensor, Tensor], Call]


def find_contender(name: str) -> Contender:
    if name in CONTENDERS:
        return CONTENDERS[name]
    return functools.partial(_like_sdpa, pkgutil.resolve_name(name))


def backend_of(provider: str) -> str:
    """The back end that a provider such as `heedful-triton` forces, or nothing."""
    return next((x for x in BACKENDS if provider == f"heedful-{x}"), "")


def forcing(backend: str | None) -> AbstractContextManager[None]:
    """For a `--backend` that may not have been given."""
    return use_backend(backend) if backend else nullcontext()


def within(context: Callable[[], AbstractContextManager[Any]], call: Call) -> Call:
    def forced() -> Tensor:
        with context():
            return call()

    return forced


def _heedful(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if case.as_mask:
        mask = case.dense_mask(q.device)
        return lambda: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return functools.partial(attention, q, case.live(k), case.live(v), **case.options(q.device))


def _like_sdpa(
    function: Callable[..., Tensor], case: Case, q: Tensor, k: Tensor, v: Tensor
) -> Call:
    if case.softcap:
        raise NotImplementedError("SDPA has no softcap")
    grouped = case.heads != case.kv_heads
    if case.is_plain:
        return lambda: function(q, k, v, is_causal=case.causal, enable_gqa=grouped)
    if case.has_bias:
        by_key = case.bias(q.device).to(q.dtype).expand(-1, -1, -1, case.length).contiguous()
        mask = by_key.expand(-1, -1, case.q_len, -1)
    else:
        mask = case.dense_mask(q.device)
    if case.alibi:
        tokens = torch.arange(case.length, device=q.device)
        distances = tokens - tokens[: case.q_len, None] - case.first_position
        bias = case.slopes(q.device)[:, None, None] * distances
        mask = bias.masked_fill(~mask, -math.inf).to(q.dtype)[None]
    return lambda: function(q, k, v, attn_mask=mask, enable_gqa=grouped)


def _forced(context: Callable[[], AbstractContextManager[Any]], contender: Contender) -> Contender:
    return lambda case, q, k, v: within(context, contender(case, q, k, v))


def block_mask_of(
    mask_mod: Callable[..., Tensor], q_len: int, k_len: int, device: torch.device
) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    # Uncompiled, it would hold the whole mask.
    build = torch.compile(create_block_mask) if k_len > 2**14 else create_block_mask
    return build(mask_mod, None, None, q_len, k_len, device)


def compiled_flex(dynamic: bool = False, max_autotune: bool = False) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    mode = "max-autotune-no-cudagraphs" if max_autotune else None
    return torch.compile(flex_attention, dynamic=dynamic, mode=mode)


def _flex(case: Case, q: Tensor, k: Tensor, v: Tensor, is_ours: bool = False) -> Call:
    keeps, heads, cap, first = case.keeper(q.device), case.heads, case.softcap, case.first_position

    def change(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if cap:
            return cap * torch.tanh(score / cap)
        if case.has_bias:
            return score + (row + first - key if case.mod == "rel" else 2 * head)
        return score + (key - row - first) * torch.exp2(-8 * (head + 1) / heads)

    blocks = None
    if case.causal:
        sizes = (case.q_len, case.length, q.device)
        blocks = block_mask_of(lambda batch, head, row, key: keeps(row, key), *sizes)
    flex = heedful.flex_attention if is_ours else compiled_flex(case.dynamic, case.max_autotune)
    score_mod = change if cap or case.alibi or case.has_bias else None
    return functools.partial(flex, q, k, v, score_mod, blocks, enable_gqa=True)


def _flash_attn(case: Case, q: Tensor, k: Tensor, v: Tensor, with_cache: bool = False) -> Call:
    library = importlib.import_module("flash_attn")
    if case.prefix or case.has_bias or case.as_mask:
        raise NotImplementedError("flash-attn has no masks, biases or prefixes")
    if with_cache and not case.decoding:
        raise NotImplementedError("its cache call is for decoding")
    options = {
        "causal": case.causal,
        "window_size": (case.window - 1, 0) if case.window else (-1, -1),
        "softcap": case.softcap or 0.0,
        "alibi_slopes": case.slopes(q.device) if case.alibi else None,
    }
    if with_cache:
        lengths = torch.full((case.batch,), case.live_length, dtype=torch.int32, device=q.device)
        function = functools.partial(library.flash_attn_with_kvcache, cache_seqlens=lengths)
    else:
        function, k, v = library.flash_attn_func, case.live(k), case.live(v)
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    if not case.documents:
        return lambda: function(*tensors, **options).transpose(1, 2)
    lengths = torch.tensor([0, *case.documents * case.batch], device=q.device)
    packed = [x.flatten(0, 1) for x in tensors]
    bounds = (*[lengths.cumsum(0).int()] * 2, *[max(case.documents)] * 2)
    call = functools.partial(library.flash_attn_varlen_func, *packed, *bounds, **options)
    return lambda: call().unflatten(0, (case.batch, -1)).transpose(1, 2)


def _newer_flash(provider: str, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if case.prefix or case.has_bias or case.as_mask or case.alibi or case.documents:
        raise NotImplementedError(f"no masks, biases or documents are asked of {provider}")
    q, k, v = (x.transpose(1, 2) for x in (q, case.live(k), case.live(v)))
    rules = case.causal, case.window and case.window - 1, case.softcap or 0.0
    call = functools.partial(peers.flash_attention, provider, q, k, v, *rules)
    return lambda: call().transpose(1, 2)


def _flashmla(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    raise NotImplementedError("FlashMLA serves only the suite latent")


def _flashinfer(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Call:
    library = importlib.import_module("flashinfer")
    if case.prefix or case.has_bias or case.as_mask or case.alibi or case.backward:
        raise NotImplementedError("no masks, biases or gradients are asked of FlashInfer")
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, case.live(k), case.live(v))]
    bounds = (
        torch.tensor([0, *(case.documents or (length,)) * case.batch]).cumsum(0).int().to(q.device)
        for length in (case.q_len, case.live_length)
    )
    plan = library.BatchPrefillWithRaggedKVCacheWrapper(q.new_zeros(2**28, dtype=torch.uint8))
    plan.plan(
        *bounds, case.heads, case.kv_heads, case.dim,
        causal=case.causal, window_left=(case.window or 0) - 1, logits_soft_cap=case.softcap,
        q_data_type=q.dtype,
    )  # fmt: skip
    return lambda: plan.run(*packed).unflatten(0, (case.batch, -1)).transpose(1, 2)


_sdpa = functools.partial(_like_sdpa, pytorch_sdpa)
SDPA_BACKENDS = {
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
CONTENDERS: dict[str, Contender] = {
    "heedful": _heedful,
    **{f"heedful-{x}": _forced(functools.partial(use_backend, x), _heedful) for x in BACKENDS},
    "sdpa": _sdpa,
    **{x: _forced(functools.partial(sdpa_kernel, y), _sdpa) for x, y in SDPA_BACKENDS.items()},
    "heedful-flex": functools.partial(_flex, is_ours=True),
    "flex": _flex,
    **{x: functools.partial(_newer_flash, x) for x in ("fa3", "fa4")},
    "flashmla": _flashmla,
    "flash-attn": _flash_attn,
    "fakv": functools.partial(_flash_attn, with_cache=True),
    "flashinfer": _flashinfer,
}
