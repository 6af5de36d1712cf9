"""The public functions. docs/api.md defines what their options mean."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from heedful._api.kv_cache import KVCache
from heedful._api.per_row import PerRow
from heedful._dispatch import choice
from heedful._dispatch.scope import forced
from heedful._mods.tape import trace
from heedful._ops import attention_ops, function_calls
from heedful._spec.autocast import autocast
from heedful._spec.options import (
    CAUSAL,
    Options,
    Settings,
    Tensors,
    Variant,
    Window,
    check_are_tensors,
    pack,
    parse_own_variant,
    parse_variant,
    split_options,
    tensor,
)
from heedful._spec.problem import check_call, check_parts


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **o: Unpack[Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **o: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    prefix: int | Tensor | None = None,
    documents: Tensor | None = None,
    alibi: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout: float = 0.0,
    indices: Tensor | None = None,
    index_block: int = 1,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    precision: str | None = None,
    invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention over `[batch, heads, length, dim]` tensors with any strides.

    Query row `i` sits at position `p = i + Lk - Lq`. A row with no visible key gives zeros.

    Args:
        q: Queries. Their number of heads is any multiple of that of `k` and `v`.
        k: Keys.
        v: Values, whose head dim may differ.
        mask: Boolean (True attends) or additive, broadcastable to `[B, Hq, Lq, Lk]`.
        causal: Keep keys `j <= p`.
        window: `(left, right)` keeps `p - left <= j <= p + right`. None is unbounded.
        prefix: An integer or `[B]`. With `causal`, keys `j < prefix` are visible to every row.
        documents: Integer `[B, Lk]`. A row sees only its own run of equal ids.
        alibi: Slopes, `[Hq]` or `[B, Hq]`. Adds `-slope * abs(p - j)`.
        softcap: Turns each score into `softcap * tanh(score / softcap)`.
        sinks: `[Hq]` logits that join the softmax's denominator only.
        scale: Multiplies the dot products. The default is `dim ** -0.5`. A tensor of one
            entry gets its gradient.
        dropout: The probability of dropping each weight.
        indices: Integer `[B, 1 or Hkv, Lq, n]`: the keys that each query may see, or -1.
        index_block: How many adjacent keys each of the indices names.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, where `q_idx` is `p`.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, True where the row sees the key.
        precision: `"int8"` or `"fp8"` rounds the products' operands to 8 bits.
        invariant: Give a token the same bits in any batch, prompt, chunk or decoding step.
        return_lse: Also return each row's log-sum-exp, `[B, Hq, Lq]`, which `merge` takes.
    """
    if scale is not None and isinstance(scale, Tensor):
        q, k, scale = attention_ops.take_scale(autocast(Tensors(q, k, v)), scale)
    tensors, settings = split_options(
        q, k, v, mask, causal, window, prefix, documents, alibi, softcap, sinks, scale, dropout,
        return_lse, indices, index_block, precision, invariant,
    )  # fmt: skip
    if score_mod is None and mask_mod is None:
        out, lse = attention_ops.attention(tensors, parse_own_variant, settings)
    else:
        functions = score_mod, mask_mod, None
        out, lse = function_calls.attention(tensors, parse_own_variant, settings, functions)
    return out if lse is None else (out, lse)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attention` over sequences packed into `[tokens, heads, dim]` tensors.

    Sequence `b` holds the tokens from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. Options are
    sized as for a batch padded to the two maximum lengths. Tokens outside every sequence give
    zeros, and `lse` is `[heads, tokens]`.
    """
    call = _split_dense("varlen_attention", q, k, v, return_lse, options)
    tensors, settings = pack(*call, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = attention_ops.attention(tensors, parse_own_variant, settings)
    return out if lse is None else (out, lse)


def cached_attention(
    q: Tensor,
    cache: KVCache,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    counts: PerRow | None = None,
    tree: Tensor | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attention` over each row's live keys, and causal unless `causal=False`.

    Args:
        q: `[batch, heads, n, dim]`. A row's last real query lines up with its last key.
        cache: The keys and values.
        k: With `v`, tokens to append first. The bits are those of `cache.append`, then this call.
        v: Their values.
        counts: How many of each row's queries, and of its new tokens, are real. The other
            queries give zeros.
        tree: Boolean `[batch, n, n]`: which of this step's tokens each of them sees.
        return_lse: Also return each row's log-sum-exp.
        options: Those of `attention`, with the capacity as the number of keys.
    """
    tensors, settings = split_cached("cached_attention", q, cache, return_lse, options)
    calls, new = cache._calls, None
    if tree is not None:
        tensors = tensors._replace(tree=tree)
    held, known = (calls.cache, None) if counts is None else cache._with_counts(counts, q)
    if k is not None or v is not None:
        new = k, v
        if type(k) is not Tensor or type(v) is not Tensor or held[1].latent:
            new = cache._new_tokens(k, v)
        if counts is not None and tensor("k", k).shape[2:3] != q.shape[2:3]:
            raise ValueError(
                f"k: with counts, expected as many tokens as q's shape {list(q.shape)} has, "
                f"found shape {list(tensor('k', k).shape)}"
            )
    out, lse = calls.whole(calls.attend, tensors, held, settings, new, known)
    return out if lse is None else (out, lse)


def attention_weights(
    q: Tensor, k: Tensor, *, return_lse: bool = False, **options: Unpack[Options]
) -> Any:
    """The `[B, Hq, Lq, Lk]` probabilities that `attention` applies to the values.

    For debugging and word timestamps: plain PyTorch operations compute the whole matrix, whichever
    back end is forced.
    """
    call = _parse(*_split_dense("attention_weights", q, k, k, return_lse, options))
    weights, lse = attention_ops.attention_weights(*call)
    return weights if lse is None else (weights, lse)


def merge(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """From attention over disjoint sets of keys to `(output, lse)` over their union.

    The parts come from `attention` or `varlen_attention`, in lists or stacked. Give `sinks` to
    one part only.
    """
    outputs = [tensor("outputs", x) for x in outputs]
    lses = [tensor("lses", x) for x in lses]
    check_parts(outputs, lses)
    return attention_ops.merge(outputs, lses)


def explain(
    q: Tensor,
    k: Tensor | KVCache,
    v: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> choice.Explanation:
    """Which back end (`.backend`) and kernel (`.kernel`) serve this call, and why no other does.

    It is a call of `attention`, or with a cache in place of `k` and `v`, of `cached_attention`.
    """
    if isinstance(k, KVCache) and v is None:
        tensors, settings = split_cached("explain", q, k, return_lse, options)
        with torch.no_grad():
            problem = k._calls.problem_of(tensors, parse_variant(*settings))
    else:
        k, v = tensor("k", k), tensor("v", v)
        problem = check_call(*_parse(*_split_dense("explain", q, k, v, return_lse, options)))
    return choice.explain(problem, forced.backend)


def _split(
    function: str, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, options: Options
) -> tuple[Tensors, Settings]:
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")
    given: dict[str, Any] = dict(options)
    score_mod, mask_mod = given.pop("score_mod", None), given.pop("mask_mod", None)
    if score_mod is not None or mask_mod is not None:
        given["mods"] = trace(score_mod, mask_mod, q)
    return split_options(q, k, v, return_lse=return_lse, **given)


def _split_dense(
    function: str, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, options: Options
) -> tuple[Tensors, Settings]:
    """For keys that are at hand, which a scale in a tensor needs."""
    if (scale := options.get("scale")) is not None and isinstance(scale, Tensor):
        q, k, options["scale"] = attention_ops.take_scale(autocast(Tensors(q, k, v)), scale)
    return _split(function, q, k, v, return_lse, options)


def split_cached(
    function: str, q: Tensor, cache: KVCache, return_lse: bool, options: Options
) -> tuple[Tensors, Settings]:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache: expected a KVCache, found {type(cache).__name__}")
    calls = cache._calls
    if type(q) is not Tensor or q.dtype != calls.dtype:
        q = calls.cast(tensor("q", q))
    if q.dtype != calls.dtype:
        raise TypeError(f"q: expected the cache's dtype, {calls.dtype}, found {q.dtype}")
    k, v = calls.contents.k, calls.contents.v
    if not options and return_lse is False:
        return Tensors(q, k, v), CAUSAL
    options.setdefault("causal", True)
    return _split(function, q, k, v, return_lse, options)


def _parse(tensors: Tensors, settings: Settings) -> tuple[Tensors, Variant]:
    check_are_tensors(tensors)
    return autocast(tensors), parse_own_variant(*settings)
