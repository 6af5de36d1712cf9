"""FlashAttention-3's functions, under the name that its newer releases add."""

from heedful.compat.flash_attn_interface import *  # noqa: F403
