"""The name of the module that is making a call, from the stack. Hooks would slow every module."""

import collections
import os
import re
import sys
import weakref
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from heedful._spec import torch_private as private

_MODULE_CALL = nn.Module.__call__.__code__
_FORWARD_TO_CALL = 2  # frames
_LIBRARIES = tuple(
    os.path.dirname(x) + os.sep
    for x in (torch.__file__, os.path.dirname(os.path.dirname(__file__)), os.__file__)
)


class Layer(NamedTuple):
    name: str
    is_attention: bool = False  # going by its name or its class


_known: dict[int, tuple[weakref.ref[nn.Module], Layer]] = {}
_roots: collections.Counter[str] = collections.Counter()
# The depth of the last call's `forward`, and its place in that. Layers repeat, and a walk is slow.
_last_site: tuple[int, object, int] = 1, None, 0


def current() -> Layer:
    """Outside any module it is the line of the program."""
    return _at_last_site() or _by_walking()


def _at_last_site() -> Layer | None:
    depth, code, place = _last_site
    try:
        forward, call = sys._getframe(depth), sys._getframe(depth + _FORWARD_TO_CALL)
    except ValueError:  # the stack is shorter
        return None
    is_same = forward.f_code is code and forward.f_lasti == place
    return _find(call.f_locals["self"]) if is_same and call.f_code is _MODULE_CALL else None


def _by_walking() -> Layer:
    """Its depths hold for `_at_last_site`, since both have the same caller."""
    global _last_site
    start = sys._getframe(1)
    frame: FrameType | None = start
    modules: list[nn.Module] = []
    depth = 1
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            module = frame.f_locals["self"]
            if not modules and (layer := _find(module)):
                forward = sys._getframe(depth - _FORWARD_TO_CALL)
                _last_site = depth - _FORWARD_TO_CALL, forward.f_code, forward.f_lasti
                return layer
            if not isinstance(module, torch.fx.GraphModule):  # as a rule, a compiler's own
                modules.append(module)
        frame, depth = frame.f_back, depth + 1
    if not modules:
        return Layer(_line_of(start))
    if _find(modules[-1]) is None:
        _learn(modules[-1])
    return next(filter(None, map(_find, modules)))


def forget() -> None:
    _known.clear()
    _roots.clear()


def pattern_of(name: str) -> str:
    """What a model's repeated layers have in common."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", re.sub(r" #\d+", "", name))


def _find(module: nn.Module) -> Layer | None:
    entry = _known.get(id(module))
    return entry[1] if entry is not None and entry[0]() is module else None


def _learn(root: nn.Module) -> None:
    title = type(getattr(root, private.COMPILED_MODULE, root)).__name__
    _roots[title] += 1
    prefix = title if _roots[title] == 1 else f"{title} #{_roots[title]}"
    for name, module in root.named_modules(prefix=prefix):
        words = f"{name.removeprefix(prefix)} {type(module).__name__}"
        layer = Layer(
            name.replace(f".{private.COMPILED_MODULE}", ""),
            bool(re.search("(?i)attn|attention", words)),
        )
        _known[id(module)] = weakref.ref(module), layer


def _line_of(frame: FrameType | None) -> str:
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) or (
            "site-packages" in path and not path.startswith(_LIBRARIES[:2])
        ):
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return "-"
