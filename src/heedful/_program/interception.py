"""Our kernels for PyTorch's attention operators.

They sit in PyTorch's dispatcher and no name is replaced, so it does not matter how a program
reaches the operator. Subclasses, modes and tracers all see the call that they know, first.
"""

import functools
import sys

import torch

from heedful._program import compiled, multi_head, routing
from heedful._spec import torch_private as private

# Inference mode skips the keys of autograd. A kernel for NestedTensorCPU would leave PyTorch's
# table without an entry for AutogradNestedTensor once both are removed.
_SDPA_KEYS = "AutogradCPU", "AutogradCUDA", "AutogradNestedTensor", "CPU", "CUDA"


class Kernels:
    """Some kernels for PyTorch's operators, which can be put in and taken out."""

    def __init__(self, kernels: list[tuple[str, str, object]]) -> None:
        self._kernels = kernels
        self._library: torch.library.Library | None = None

    def switch(self, on: bool) -> None:
        if on and self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            for name, key, kernel in self._kernels:
                # Dynamo would compile a kernel that it finds running under a compiled function.
                uncompiled = private.never_compiled(kernel)
                self._library.impl(name, uncompiled, key, with_keyset=key == "BackendSelect")
        # Another thread may be about to enter a kernel, and PyTorch would free it under that
        # thread. So with threads about, the kernels stay, and pass their calls on.
        elif not on and self._library is not None and len(sys._current_frames()) == 1:
            private.remove_kernels(self._library)
            self._library = None


_kernels = Kernels(
    [
        *(("scaled_dot_product_attention", key, routing.serve) for key in _SDPA_KEYS),
        # This operator has kernels for the devices, and nothing else is at the key above them.
        (private.FUSED_MULTI_HEAD, "BackendSelect", multi_head.serve),
    ]
)


def intercept(on: bool) -> None:
    if on:
        _hook_for_good()
    _kernels.switch(on)


@functools.cache
def _hook_for_good() -> None:
    private.wrap_attention_of_subclasses(routing.in_front_of)
    private.handle_in_dynamo(compiled.HANDLERS)
