"""The fused operator of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` in eval mode.

Switching their fast path off would also bring them to us, but would change their results: it
takes nested tensors, and gives zeros for padding.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from heedful._api import sdpa
from heedful._ops import attention_ops
from heedful._program import listening, routing, verdicts
from heedful._spec import torch_private as private
from heedful._spec.options import pack, parse_variant, split_options

_KEY_PADDING = 1  # a `mask_type`


def serve(keys: Any, *arguments: Any) -> Any:
    operator = getattr(torch.ops.aten, private.FUSED_MULTI_HEAD).default
    x = arguments[0]
    if routing.is_traced(x) or x.is_meta:
        return private.pass_on(operator, keys, *arguments)
    try:
        if (reason := _why_not(*arguments)) is None:
            return _attend(*arguments), None
    except (TypeError, ValueError) as refusal:
        reason = f"heedful refuses {refusal}"
    return listening.leave_to_pytorch(
        reason, x, None, lambda: private.pass_on(operator, keys, *arguments)
    )


def _why_not(
    x: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, _bias: Tensor,
    _out_weight: Tensor, _out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True,
    *_: Any,
) -> str | None:  # fmt: skip
    if reason := verdicts.why_not_now(0.0):
        return reason
    if need_weights:
        return "it returns the weights: pass need_weights=False"
    is_usual = x.dim() == 3 and x.numel() > 0 and x.size(2) == width and width % heads == 0
    if not (is_usual and x is key is value) or (x.is_nested and mask is not None):
        return "it is not self-attention as nn.MultiheadAttention calls it"
    head = weight[:1, : width // heads]
    return verdicts.why_not_here(head, head)


def _attend(
    x: Tensor, _key: Tensor, _value: Tensor, _width: int, heads: int, weight: Tensor, bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None, _need_weights: bool,
    _averages: bool = True, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    sequences = x.unbind() if x.is_nested else ()
    tokens = torch.cat(sequences) if sequences else x
    q, k, v = linear(tokens, weight, bias).unflatten(-1, (3, heads, -1)).unbind(-3)
    precision = verdicts.precision_for(q, k, v, None, 0.0)
    if not sequences:
        if mask is not None:  # as in PyTorch's kernel, any entry but zero hides its key
            mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))
        out = sdpa.attend(q, k, v, mask, 0.0, False, None, False, precision).transpose(1, 2)
        return linear(out.flatten(2), out_weight, out_bias)
    lengths = [len(y) for y in sequences]
    boundaries = torch.tensor([0, *itertools.accumulate(lengths)], device=x.device)
    call = split_options(q, k, v, precision=precision)
    tensors, settings = pack(*call, boundaries, boundaries, max(lengths), max(lengths))
    out, _ = attention_ops.attention(tensors, parse_variant, settings)
    results = linear(out.flatten(1), out_weight, out_bias).split(lengths)
    return torch.nested.as_nested_tensor(list(results))
