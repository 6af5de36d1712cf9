"""Which layers are asked for 8-bit products."""

import torch

from heedful._backends.common.growth import SHORT_QUERY
from heedful._spec.options import PRECISIONS


def set_precision(module: torch.nn.Module, precision: str | None) -> None:
    """Compute prompts and encoders in 8 bits, in a whole model or in any part of one.

    Args:
        module: A model, or one of its layers.
        precision: As for `heedful.attention`. None makes it exact again.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module: expected a model or a layer, found {type(module).__name__}")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision: expected 'int8', 'fp8' or None, found {precision!r}")
    for layer in module.modules():
        vars(layer)["_heedful_precision"] = precision


def precision_of(module: torch.nn.Module, q_len: int) -> str | None:
    """A decoding step is bound by memory, so rounding its products would gain nothing."""
    return getattr(module, "_heedful_precision", None) if q_len > SHORT_QUERY else None
