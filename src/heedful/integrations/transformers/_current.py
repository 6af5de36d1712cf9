"""What the call of a model leaves for the mask function. Layers get it through their masks alone,
so that a checkpointed one finds it again in the backward pass."""

import threading

from torch import Tensor

from heedful.integrations.transformers._documents import Documents


class Pass:
    def __init__(
        self, text: str | None, documents: Documents | None, is_packed: bool | Tensor,
        faulty: Tensor | None, is_unpadded: bool,
    ) -> None:  # fmt: skip
        self.text = text  # the class of the config whose masks it concerns
        self.documents, self.is_packed, self.faulty = documents, is_packed, faulty
        self.is_unpadded = is_unpadded  # its mask of ones is not the caller's
        self.is_masked = False  # a mask has taken the documents
        self.is_checked = False  # an inner model has refused what had to be


class Current:
    def __init__(self) -> None:
        self.forward: Pass | None = None
        self.counts_up = False  # `generate` makes the positions, so they begin no document


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.current = Current()  # compiled code of PyTorch 2.14 loses writes to a `local` itself


_per_thread = _PerThread()


def current() -> Current:
    return _per_thread.current
