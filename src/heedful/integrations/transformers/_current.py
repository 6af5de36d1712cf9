"""What the call of a model leaves for the mask function. Layers get it through their masks alone,
so that a checkpointed one finds it again in the backward pass."""

import threading

from torch import Tensor

from heedful.integrations.transformers._documents import Documents


class Pass:
    def __init__(
        self, text: str | None, documents: Documents | None, is_packed: bool | Tensor,
        faulty: Tensor | None,
    ) -> None:  # fmt: skip
        self.text = text  # the class of the config whose masks it concerns
        self.documents, self.is_packed, self.faulty = documents, is_packed, faulty
        self.is_masked = False  # a mask has taken the documents
        self.is_checked = False  # an inner model has refused what had to be


class _Current(threading.local):
    def __init__(self) -> None:
        self.forward: Pass | None = None
        self.counts_up = False  # `generate` makes the positions, so they begin no document


current = _Current()
