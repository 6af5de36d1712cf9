"""`attn_implementation="heedful"` and its cache, for Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from heedful.integrations.transformers._attention import attend
from heedful.integrations.transformers._cache import HeedfulCache
from heedful.integrations.transformers._masks import make_mask

__all__ = ["HeedfulCache", "register"]

_NAME = "heedful"


def register() -> None:
    """Let models be loaded with `attn_implementation="heedful"`. Calling it again is harmless."""
    AttentionInterface.register(_NAME, attend)
    # Without a mask function, transformers silently drops padding, windows and packing.
    AttentionMaskInterface.register(_NAME, make_mask)
