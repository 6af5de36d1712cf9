"""The choices that hold for the running thread or asyncio task."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Choices:
    backend: str | None = None
    # The others are set while a checkpointed block is recomputed, from its forward pass.
    patched: bool | None = None  # whether `enable` or `patch_sdpa` held
    followed: bool = True  # see `checkpoints.is_followed`
    backward_pass: int = -1  # the one that recomputes, by autograd's number
    hook: object = None  # on saved tensors, around the recomputation

    def with_backend(self, name: str) -> "Choices":
        return Choices(name, self.patched, self.followed, self.backward_pass, self.hook)


_DEFAULT = Choices()
_chosen: ContextVar[Choices] = ContextVar("heedful_choices")


class _Reader:
    # Dynamo cannot trace a `ContextVar`, but it calls and guards a property with a built-in getter.
    # Where nothing is chosen, this one returns its argument, the reader.
    chosen = property(_chosen.get)


class _Traced(threading.local):
    """For blocks inside compiled code, which can set no `ContextVar` and never yields to a task."""

    def __init__(self) -> None:
        self.chosen: Choices | None = None


_reader, _traced = _Reader(), _Traced()


def current() -> Choices:
    chosen = _traced.chosen or _reader.chosen
    return chosen if type(chosen) is Choices else _DEFAULT


class _Forced:
    @property
    def backend(self) -> str | None:
        chosen = _traced.chosen or _reader.chosen  # `current`, without the time of a call
        return chosen.backend if type(chosen) is Choices else None


forced = _Forced()


@contextlib.contextmanager
def choosing(choices: Choices) -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        outer, _traced.chosen = _traced.chosen, choices
        try:
            yield
        finally:
            _traced.chosen = outer
    else:
        previous = current()
        _chosen.set(choices)
        try:
            yield
        finally:
            _chosen.set(previous)  # a token could not be reset from another task
