"""Attention in programs from `torch.export`. docs/export.md is the manual."""

from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from heedful._api.kv_cache import KVCache
from heedful._export import sdpa_nodes
from heedful._export.graphs import autocasts, is_on_gpu, rewritten
from heedful._export.traced_nodes import COMPOSITE, use_traced_op
from heedful._ops.cache_calls import CacheCalls
from heedful._spec.errors import UnsupportedError

__all__ = [
    "CacheBuffers",
    "Replacement",
    "decompose",
    "replace_sdpa",
    "standalone",
    "to_executorch",
]

# AOTInductor takes a buffer of one element, such as one row's length, to keep its first value.
_FOLDS_COUNTERS = torch.__version__ < "2.15"


class Replacement(NamedTuple):
    """What `replace_sdpa` did. Nodes go by their names in the program that it was given."""

    program: ExportedProgram
    replaced: list[str]
    left: dict[str, str]  # with the reason for each


def replace_sdpa(program: ExportedProgram) -> Replacement:
    """A copy of the program with heedful's operator in place of each SDPA node it can serve."""
    replaced, left = [], {}

    def change(node: Node, name: str) -> None:
        if sdpa_nodes.is_sdpa(node):
            try:
                sdpa_nodes.replace(node, autocasts(program.graph_module, name))
            except sdpa_nodes.LeftAloneError as reason:
                left[name] = str(reason)
            else:
                replaced.append(name)

    return Replacement(rewritten(program, change), replaced, left)


def standalone(program: ExportedProgram) -> ExportedProgram:
    """A copy of the program whose AOTInductor package runs without heedful.

    Each call stays one node until it is compiled: to the portable kernels on a GPU, and to
    PyTorch's own operations elsewhere.
    """
    return rewritten(program, lambda node, name: use_traced_op(node, name, None))


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A copy of the program in which heedful's operators are spelt out in PyTorch's own.

    It is saved, loaded and run without heedful, but holds each call's whole matrix of scores.
    """
    return _expanded(rewritten(program, lambda node, name: use_traced_op(node, name, "torch")))


def _expanded(traced: ExportedProgram) -> ExportedProgram:
    known = torch.export.default_decompositions()
    table = {op: known[op] for op in COMPOSITE}
    result: ExportedProgram = traced.run_decompositions(table, decompose_custom_triton_ops=True)
    return result


def to_executorch(program: ExportedProgram) -> Any:
    """ExecuTorch's `ExecutorchProgramManager` for a program. Its `buffer` is the `.pte`.

    A program on the CPU goes to XNNPACK. One on a GPU goes to the CUDA delegate, and also needs the
    file of its `write_tensor_data_to_file`. Buffers, a cache's among them, start as they are now.
    """
    from heedful._export import executorch  # which is an optional dependency

    if is_on_gpu(program):
        return executorch.lower_for_gpu({"forward": standalone(program)})

    def change(node: Node, name: str) -> None:
        use_traced_op(node, name, "torch")
        executorch.check_for_cpu(node, name)

    return executorch.lower_for_cpu(_expanded(rewritten(program, change)))


class CacheBuffers(torch.nn.Module):
    """Holds a `KVCache`'s tensors as buffers, which makes it the state of an exported program."""

    def __init__(self, cache: KVCache) -> None:
        super().__init__()
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache: expected a KVCache, found {type(cache).__name__}")
        if cache.device.type == "vulkan":
            raise UnsupportedError("a cache on a Vulkan device has no tensors to export")
        self._cache = cache
        for name, x in cache._calls.contents.by_name().items():
            self.register_buffer(name, x, persistent=False)

    @property
    def cache(self) -> KVCache:
        """Read this in each `forward`, since export and `.to()` exchange a module's buffers."""
        named, held = {x: getattr(self, x) for x in self._buffers}, self._cache._calls.contents
        if torch.compiler.is_exporting() and _FOLDS_COUNTERS:
            for x in named.values():
                if x is not None and x.numel() == 1:
                    x.copy_(x.reshape(1).flip(0).reshape(x.shape))  # which it cannot see through
        if all(named[name] is x for name, x in held.by_name().items()):
            return self._cache
        dtype = named["k" if named["k_scales"] is None else "k_scales"].dtype
        return KVCache._of(CacheCalls(held.in_tensors(named), dtype, is_own=False))
