"""Changes to the Python modules that define models, where these know attentions only by name.

Each change is made once, and does nothing under any other attention.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from heedful.integrations.transformers._chosen import Blocks, TopK
from heedful.integrations.transformers._latent import Latent
from heedful.integrations.transformers._models import NAME, tables_in, warn_of_own_attention

Function = Callable[..., Any]
LATENT_PACKAGES: set[str] = set()  # those whose layers cache latent vectors
_replacements: set[Function] = set()


def adapt_source_of(model_class: type) -> None:
    source = sys.modules.get(model_class.__module__)
    names = getattr(source, "__dict__", {})
    for table in tables_in(names):
        table.setdefault(NAME, _with_warning(table.get("sdpa", table["eager"])))
    if not model_class.__module__.startswith("transformers.models."):
        return  # the rest relies on what functions of these names compute there
    if "build_attention_mask_from_topk" in names:
        _replace(source, "build_attention_mask_from_topk", _without_dense_mask)
    for name, layer in list(names.items()):
        if name.endswith(("Attention", "MLA")) and _caches_before_it_expands(layer):
            _replace(layer, "expand_kv", _without_expanding)
            LATENT_PACKAGES.add(names["__package__"])
        elif name.endswith("Indexer") and _drops_padding(layer):
            _replace(layer, "forward", _with_padding)


def _replace(owner: Any, name: str, change: Callable[[Function], Function]) -> None:
    if (function := getattr(owner, name)) not in _replacements:
        _replacements.add(replacement := functools.wraps(function)(change(function)))
        setattr(owner, name, replacement)


def _with_warning(layer_class: Any) -> Any:
    def build(config: Any, *args: Any, **kwargs: Any) -> Any:
        warn_of_own_attention(f"layers of {layer_class.__name__}")
        return layer_class(config, *args, **kwargs)

    return build


def _without_dense_mask(build: Function) -> Function:
    def mask(config: Any, topk_indices: Any, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation == NAME:
            return TopK(topk_indices)
        return build(config, topk_indices, *args, **kwargs)

    return mask


def _caches_before_it_expands(layer: Any) -> bool:
    """Otherwise transformers' caches need the expanded keys. Names are in order of first use."""
    if not hasattr(layer, "expand_kv"):
        return False
    used = inspect.unwrap(layer.forward).__code__.co_names
    return "expand_kv" in used and "update" in used[: used.index("expand_kv")]


def _without_expanding(expand: Function) -> Function:
    def expand_kv(self: Any, kv_nope: Any, k_rot: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return expand(self, kv_nope, k_rot)
        latent = Latent(self, expand, kv_nope, k_rot)
        return latent, latent

    return expand_kv


def _drops_padding(indexer: Any) -> bool:
    """MiniMax-M3 hands blocks and no mask to every attention but "eager" and "sdpa"."""
    code = inspect.unwrap(indexer.forward).__code__
    return code.co_varnames[3:4] == ("attention_mask",) and "block_indices" in code.co_varnames


def _with_padding(choose: Function) -> Function:
    def forward(
        self: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        found = choose(self, hidden_states, position_embeddings, attention_mask, *args, **kwargs)
        is_ours = self.config._attn_implementation == NAME
        return (Blocks(found[0], attention_mask), found[1]) if is_ours else found

    return forward
