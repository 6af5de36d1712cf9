"""FlashAttention-3, FlashAttention-4 and FlashMLA, which are used where they are installed.

Tensors are in those libraries' order, with tokens before heads. vLLM's wheel holds builds of
FlashAttention-3 and FlashMLA. They are loaded without importing vLLM, and called as 0.36 does.
"""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute", "flashmla": "flash_mla"}
_IN_VLLM = {"fa3": ("vllm_flash_attn", "_vllm_fa3_C"), "flashmla": (".", "_flashmla_C")}


def is_missing(provider: str) -> bool:
    """Whether it is one of these three, and not installed."""
    return provider in _MODULES and not (_has_module(provider) or _vllm_binary(provider))


def flash_attention(
    provider: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, left: int | None = None,
    softcap: float = 0.0,
) -> Tensor:  # fmt: skip
    library, is_vllms = _load(provider)
    if provider == "fa4":
        window = (None, None) if left is None else (left, 0)
        out = library.flash_attn_func(q, k, v, causal=causal, window_size=window, softcap=softcap)
        return _first(out)
    sides = (-1, -1) if left is None else (left, 0)
    if is_vllms:
        if q.requires_grad:
            raise NotImplementedError("vLLM's build of FlashAttention-3 has no backward pass")
        return _vllm_fa3(library, q, k, v, causal, sides, softcap)
    splits = 0 if q.shape[1] == 1 else 1  # 0 leaves it to the library, as its cache call does
    options = {"causal": causal, "window_size": sides, "softcap": softcap, "num_splits": splits}
    return _first(library.flash_attn_func(q, k, v, **options))


def paged_step(
    provider: str, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor,
    cu_seqlens_q: Tensor, longest: tuple[int, int],
) -> Callable[[], Tensor]:  # fmt: skip
    """Causal, with packed queries. `longest` is the most queries and keys of a sequence."""
    library, is_vllms = _load(provider)
    if is_vllms:
        paging = (cu_seqlens_q, None, None, None, lengths, *longest, table)
        return lambda: _vllm_fa3(library, q, k, v, True, paging=paging)
    options = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": longest[0], "page_table": table}
    if provider == "fa3":
        function, options["cache_seqlens"] = library.flash_attn_with_kvcache, lengths
    else:
        function = library.flash_attn_varlen_func
        options |= {"seqused_k": lengths, "max_seqlen_k": longest[1]}
    return lambda: _first(function(q, k, v, causal=True, **options))


def latent_step(
    q: Tensor, pool: Tensor, table: Tensor, lengths: Tensor, v_dim: int
) -> Callable[[], Tensor]:
    """FlashMLA's. Its schedule is made once, as an engine makes one for all of a model's layers."""
    library, is_vllms = _load("flashmla")
    if is_vllms:
        arguments = (q, pool, v_dim, lengths, table, q.shape[3] ** -0.5, False)
        schedule = library.dense_decode_fwd(*arguments, None, None, None)[2:]
        return lambda: _first(library.dense_decode_fwd(*arguments, *schedule, None))
    schedule = library.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return lambda: _first(library.flash_mla_with_kvcache(q, pool, table, lengths, v_dim, *schedule))


def top_k_prefill(q: Tensor, kv: Tensor, indices: Tensor, v_dim: int) -> Callable[[], Tensor]:
    """FlashMLA's, of one sequence."""
    library, is_vllms = _load("flashmla")
    arguments = (q, kv, indices, q.shape[2] ** -0.5, v_dim)
    if is_vllms:
        return lambda: _first(library.sparse_prefill_fwd(*arguments, None, None, None))
    return lambda: _first(library.flash_mla_sparse_fwd(*arguments))


def _vllm_fa3(
    operators: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool,
    window: tuple[int, int] = (-1, -1), softcap: float = 0.0, paging: tuple[Any, ...] = (None,) * 8,
) -> Tensor:  # fmt: skip
    appended, rotary_and_scales = [None] * 4, [None] * 8
    rules = (q.shape[-1] ** -0.5, causal, *window, softcap)
    defaults = (True, None, 0, None, 0, None, 1, 0, None)  # of scheduling, sinks and parallelism
    return _first(operators.fwd(q, k, v, *appended, *paging, *rotary_and_scales, *rules, *defaults))


def _first(found: Any) -> Tensor:
    out: Tensor = found if isinstance(found, Tensor) else found[0]
    return out


_loaded: dict[str, tuple[Any, bool]] = {}


def _load(provider: str) -> tuple[Any, bool]:
    """Its module, or else vLLM's operators, and whether it is those."""
    if provider not in _loaded:
        if not _has_module(provider) and (binary := _vllm_binary(provider)):
            torch.ops.load_library(str(binary))
            _loaded[provider] = getattr(torch.ops, _IN_VLLM[provider][1]), True
        else:
            _loaded[provider] = importlib.import_module(_MODULES[provider]), False
    return _loaded[provider]


def _has_module(provider: str) -> bool:
    package, _, inner = _MODULES[provider].partition(".")
    return bool(_files_of(package, inner) if inner else importlib.util.find_spec(package))


def _vllm_binary(provider: str) -> Path | None:
    if provider not in _IN_VLLM:
        return None
    return next(iter(_files_of("vllm", "{}/{}.*so".format(*_IN_VLLM[provider]))), None)


def _files_of(package: str, pattern: str) -> list[Path]:
    """Found without importing the package."""
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return [path for folder in folders for path in Path(folder).glob(pattern)]
