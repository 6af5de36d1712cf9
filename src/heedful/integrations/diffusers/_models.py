"""Finding a model's attention modules, and taking over their calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Unpack

from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.modeling_utils import ModelMixin
from torch.nn import Module

from heedful._spec.options import Options
from heedful.integrations.diffusers import _calls

_ATTENTION = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_NOTE = "_heedful_forward"


def use(model: Any, **options: Unpack[Options]) -> None:
    """Make heedful serve the attention of this model alone. A second call replaces the options.

    Args:
        model: A model, any part of one, or a pipeline, which stands for its diffusers models.
        options: Those of `attention` that the model does not set itself, such as `precision`.
    """
    checked = _calls.check_options(options)
    if checked and not isinstance(model, Module) and hasattr(model, "components"):
        raise TypeError(
            f"model: expected one model with {' and '.join(checked)}, such as the pipeline's "
            "transformer or unet, found a pipeline"
        )
    if not (modules := [x for x in _modules_of(model) if _attends(x)]):
        raise ValueError(f"model: expected attention in it, found none in {type(model).__name__}")
    for module in modules:
        if (forward := vars(module).get(_NOTE)) is None:
            forward = vars(module)[_NOTE] = vars(module)["forward"] = _Forward(module)
        elif not _wraps(module.forward, forward):  # a hook's removal took it away
            forward.inner, vars(module)["forward"] = module.forward, forward
        forward.options = checked
        # Only diffusers' native back end calls PyTorch's function. A class's own choice is one
        # that its masks need.
        processor: Any = getattr(module, "processor", None)
        if getattr(type(processor), "_attention_backend", False) is None:
            processor._attention_backend = AttentionBackendName.NATIVE


def restore(model: Any) -> None:
    """Give the attention of a model, a part or a pipeline back to PyTorch."""
    for module in _modules_of(model):
        if (forward := vars(module).get(_NOTE)) is not None:
            forward.options = None  # it stays, since hooks may have wrapped it
            processor: Any = getattr(module, "processor", None)
            if getattr(processor, "_attention_backend", None) is AttentionBackendName.NATIVE:
                processor._attention_backend = None


class _Forward:
    """An attention module's `forward`. It is no closure, so a copy of the model gets its own."""

    def __init__(self, module: Module) -> None:
        self.module, self.inner = module, module.forward
        self.options: dict[str, Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options is None or _skips_scores(self.module):
            return self.inner(*args, **kwargs)
        return _calls.serve(self.options, self.inner, args, kwargs)


def _wraps(outer: Any, forward: _Forward) -> bool:
    return inspect.unwrap(outer, stop=lambda x: x is forward) is forward


def _skips_scores(module: Module) -> bool:
    """Perturbed-attention guidance waits for PyTorch's function too, to skip it."""
    if (registry := getattr(module, "_diffusers_hook", None)) is None:
        return False
    hooks = registry.hooks.values()
    return any(isinstance(x, AttentionProcessorSkipHook) and x.skip_attention_scores for x in hooks)


def _modules_of(model: Any) -> list[Module]:
    if isinstance(model, Module):
        return list(model.modules())
    if not isinstance(parts := getattr(model, "components", None), dict):
        raise TypeError(f"model: expected a module or a pipeline, found {type(model).__name__}")
    # A compiled model is a module around the model.
    found = (x for part in parts.values() if isinstance(part, Module) for x in part.modules())
    return [x for model in found if isinstance(model, ModelMixin) for x in model.modules()]


def _attends(module: Module) -> bool:
    # Not `hasattr`, since a compiled model would answer for what it holds.
    has_processor = "processor" in vars(module) or "processor" in dict(module.named_children())
    return has_processor or _names_attention(type(module))  # type: ignore[arg-type]


@functools.cache
def _names_attention(kind: type) -> bool:
    """Many VAEs have no processors, and call PyTorch's function in a block's own methods."""
    methods = (x for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in methods)
    return any(code and _ATTENTION.intersection(code.co_names) for code in codes)
