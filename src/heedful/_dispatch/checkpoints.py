"""Recomputing a checkpointed block under the choices of its forward pass.

PyTorch restores autocast and the generators for a recomputation, but has no hook for other state.
So the attribute in which each kind of checkpoint keeps its function becomes a descriptor.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from heedful._dispatch import patch, scope
from heedful._dispatch.scope import Choices
from heedful._spec import torch_private as private

_UNSEEN = Choices(patched=False)  # of a forward pass that ran before the first block


@functools.cache
def follow() -> None:
    """From now on: a block may end long before its backward pass, or begin after the forward."""
    reentrant, other = private.checkpoint_classes()
    reentrant.run_function = _Remembered("run_function", False)
    other.recompute_fn = _Remembered("recompute_fn", True)


class _Remembered:
    def __init__(self, name: str, sets_hooks: bool) -> None:
        self._name, self._sets_hooks = name, sets_hooks

    def __set__(self, owner: Any, function: Callable[..., Any]) -> None:
        patched = patch.holds()
        followed = not patched or is_followed(despite_hooks=self._sets_hooks)
        then = Choices(scope.current().backend, patched, followed)
        vars(owner).update({self._name: function, "heedful_choices": then})

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            return self
        then = vars(owner).get("heedful_choices", _UNSEEN)
        return functools.partial(_recompute, then, vars(owner)[self._name])


def _recompute(then: Choices, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        now = replace(
            then, backward_pass=private.backward_pass_number(), hook=private.saved_tensors_hook()
        )
        stack.enter_context(scope.choosing(now))
        if then.patched:
            stack.enter_context(patch.standing_in(is_block=False))
        return function(*args, **kwargs)


def is_followed(despite_hooks: bool = False) -> bool:
    """False where another library's checkpointing may run this code twice, once outside a block.

    That is in an autograd function's passes, and under hooks on saved tensors that are not
    PyTorch's own.
    """
    now = scope.current()
    if not now.followed or private.backward_pass_number() != now.backward_pass:
        return False
    hook = None if despite_hooks else private.saved_tensors_hook()
    if hook not in (None, now.hook) and not str(getattr(hook, "__module__", "")).startswith(
        "torch."
    ):
        return False
    # An autograd function's forward pass switches forward-mode derivatives off.
    if private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return True
    return not _is_inside_foreign_function()


class _Asking:
    """`is_followed` for Dynamo, which calls and guards a property with a built-in getter."""

    is_followed = property(operator.call)

    def __call__(self) -> bool:
        return is_followed()


running = _Asking()


def _is_inside_foreign_function() -> bool:
    """Given that it is inside some autograd function's forward pass."""
    from torch.utils.checkpoint import CheckpointFunction

    frame, is_pytorchs = inspect.currentframe(), False
    while frame is not None:
        if frame.f_code is CheckpointFunction.forward.__code__:
            is_pytorchs = True
        elif _is_functions_forward(frame):
            return True
        frame = frame.f_back
    return not is_pytorchs


def _is_functions_forward(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name != "forward" or code.co_varnames[:1] in ((), ("self",)):
        return False
    return isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx)
