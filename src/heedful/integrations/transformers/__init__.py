"""`attn_implementation="heedful"` and its cache, for Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from heedful.integrations.transformers._attention import attend
from heedful.integrations.transformers._batching import admit_to_batching
from heedful.integrations.transformers._cache import HeedfulCache
from heedful.integrations.transformers._masks import make_mask
from heedful.integrations.transformers._models import NAME
from heedful.integrations.transformers._passes import watch_models

__all__ = ["HeedfulCache", "register"]


def register() -> None:
    """Let models be loaded with `attn_implementation="heedful"`. Calling it again is harmless."""
    AttentionInterface.register(NAME, attend)
    # Without a mask function, transformers silently drops padding, windows and packing.
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    admit_to_batching(attend)
