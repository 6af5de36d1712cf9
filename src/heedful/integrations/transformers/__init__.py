"""`attn_implementation="heedful"` and its cache, for Hugging Face transformers.

The mask function returns a `PatternMask`: a tensor subclass that holds a window, the padding and a
cache's live length, and becomes the dense mask if anything else reads it. A rule counts as a window
only if its closure matches transformers' own. `HeedfulCache.update` appends, and returns a handle
in place of keys and values. `_passes` reads packed documents from the arguments of the outermost
`forward`, and the mask function puts them into the masks of the text model alone, so layers get
them as they get padding.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from heedful._spec.options import flag
from heedful.integrations.transformers._attention import attend
from heedful.integrations.transformers._batching import admit_to_batching
from heedful.integrations.transformers._cache import HeedfulCache
from heedful.integrations.transformers._masks import make_mask
from heedful.integrations.transformers._models import NAME
from heedful.integrations.transformers._passes import watch_models
from heedful.integrations.transformers._precision import set_precision

__all__ = ["HeedfulCache", "register", "set_precision"]


def register(*, flex: bool = False) -> None:
    """Let models be loaded with `attn_implementation="heedful"`. Calling it again is harmless.

    Args:
        flex: From now on, also serve the models that are loaded with `"flex_attention"`.
    """
    if flag("flex", flex):
        AttentionInterface.register("flex_attention", attend)
    AttentionInterface.register(NAME, attend)
    # Without a mask function, transformers silently drops padding, windows and packing.
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    admit_to_batching(attend)
