"""flash-attn 2, module for module. Tensors are `[batch, tokens, heads, dim]`, unless packed."""

from heedful.compat import flash_attn_3
from heedful.compat._stand_ins import stand_in_for
from heedful.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]
__version__ = "2.8.3"


def install() -> bool:
    """Let this process import flash-attn 2 and 3 by their own names, where they are absent.

    An installed flash-attn always wins. Returns whether `import flash_attn` gives this layer.
    """
    stand_in_for("flash_attn_3", flash_attn_3.__version__, "flash_attn_3", "flash_attn_interface")
    return stand_in_for("flash_attn", __version__, "flash_attn")
