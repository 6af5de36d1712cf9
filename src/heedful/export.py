"""Attention in programs from `torch.export`. docs/export.md is the manual."""

from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from heedful._api.kv_cache import KVCache
from heedful._export import sdpa_nodes
from heedful._export.graphs import autocasts, rewritten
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
    traced = rewritten(program, lambda node, name: use_traced_op(node, name, "torch"))
    known = torch.export.default_decompositions()
    table = {op: known[op] for op in COMPOSITE}
    result: ExportedProgram = traced.run_decompositions(table, decompose_custom_triton_ops=True)
    return result


def to_executorch(program: ExportedProgram) -> Any:
    """ExecuTorch's `ExecutorchProgramManager` for a program on the CPU. Its `buffer` is the `.pte`.

    The program's buffers, a cache's among them, start with what they hold now.
    """
    from heedful._export import executorch  # which is an optional dependency

    rewritten(standalone(program), executorch.check_node)
    return executorch.lower_for_cpu(decompose(program))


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
        if all(named[name] is x for name, x in held.by_name().items()):
            return self._cache
        dtype = named["k" if named["k_scales"] is None else "k_scales"].dtype
        return KVCache._of(CacheCalls(held.in_tensors(named), dtype, is_own=False))
