"""Attention as the layers' originals run it: autocast casts nothing, and no product is TF32."""

from typing import Any

from torch import Tensor

from heedful._backends.base import Result
from heedful._ops import attention_ops
from heedful._spec.options import Tensors, pack, parse_variant, split_options


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], deterministic: bool = False,
    packing: tuple[Tensor, Tensor, int, int] | None = None,
) -> Result:  # fmt: skip
    """`options` are those of `attention`; `packing` holds the boundaries and maximum lengths."""
    if isinstance(scale := options.get("scale"), Tensor):
        q, k, scale = attention_ops.take_scale(Tensors(q, k, v), scale)
        options = options | {"scale": scale}
    tensors, settings = split_options(q, k, v, **options)
    if packing is not None:
        tensors, settings = pack(tensors, settings, *packing)
    return attention_ops.attention(
        tensors, parse_variant, settings, casts=False, deterministic=deterministic
    )
