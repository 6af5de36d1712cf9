"""The calls that an attention module makes while it runs.

Its processor stays, with its projections, norms, adapters and masks. Only the call of PyTorch's
function, in which every processor ends, becomes ours.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._api.functions import attention
from heedful._api.sdpa import scaled_dot_product_attention
from heedful._spec.options import Options, parse_variant, split_options
from heedful.integrations.diffusers import _parallel

_SDPA = torch.nn.functional.scaled_dot_product_attention
_NATIVE = _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE]
_THE_MODELS = ("mask", "causal", "scale", "dropout")
_FUNCTIONS = ("score_mod", "mask_mod")


class _Running(threading.local):
    def __init__(self) -> None:
        self.options: dict[str, Any] | None = None


_running = _Running()


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set. What depends on shapes is checked at the call."""
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(f"use() got an unexpected keyword argument '{name}'")
        if name in _THE_MODELS:
            raise TypeError(f"{name}: expected no such option, since the model sets it")
    given = {name: value for name, value in options.items() if value is not None}
    x, others = torch.empty(0), {name: given[name] for name in given if name not in _FUNCTIONS}
    parse_variant(*split_options(x, x, x, causal=True, **others)[1])
    return given


def serve(options: dict[str, Any], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer, _running.options = _running.options, options
    try:
        with _Redirect(options):
            return forward(*args, **kwargs)
    finally:
        _running.options = outer


class _Redirect(TorchFunctionMode):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _SDPA:
            return func(*args, **(kwargs or {}))
        if not self.options:
            return scaled_dot_product_attention(*args, **(kwargs or {}))
        return _attend(self.options, *args, **(kwargs or {}))


def _attend(
    options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor,
    attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"{' and '.join(options)}: expected as many queries as keys in a causal call"
        )
    if query.dim() == 3:
        tensors = query[None], key[None], value[None]
        return _attend(options, *tensors, attn_mask, dropout_p, is_causal, scale)[0]
    own = {"mask": attn_mask, "causal": is_causal, "scale": scale, "dropout": dropout_p}
    return attention(query, key, value, **own, **options)  # type: ignore[no-any-return, call-overload]


def _native(**call: Any) -> Any:
    """diffusers' native back end, which has no ring, and differentiates outside the module."""
    config, options = call.get("_parallel_config"), _running.options
    if config is None or options is None or call.get("return_lse"):
        return _NATIVE(**call)
    return _parallel.attend(_NATIVE, options, **call)


_AttentionBackendRegistry._backends[AttentionBackendName.NATIVE] = _native
