"""Changes to the Python modules that define models, where these know attentions only by name."""

import sys
from typing import Any

from heedful.integrations.transformers._models import NAME, tables_in, warn_of_own_attention


def adapt_source_of(model_class: type) -> None:
    """Each change is made once, and does nothing under any other attention."""
    names = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
    for table in tables_in(names):
        table.setdefault(NAME, _with_warning(table.get("sdpa", table["eager"])))


def _with_warning(layer_class: Any) -> Any:
    def build(config: Any, *args: Any, **kwargs: Any) -> Any:
        warn_of_own_attention(f"layers of {layer_class.__name__}")
        return layer_class(config, *args, **kwargs)

    return build
