"""Compiling a launch in a process that has neither its tensors nor a GPU context.

The binary lands in Triton's cache on disk, where the process that measures it finds it.
"""

import copy
import importlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._runtime import gpu
from heedful._runtime.compiler import compile_function
from heedful._runtime.gpu import Gpu
from heedful._runtime.launcher import DoesNotFitError, Launch, check_fit, record_like


class Recipe(NamedTuple):
    module: str
    kernel: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    target: Any  # Triton's
    gpu: Gpu

    @property
    def identity(self) -> str:
        """Knobs that are not compiled in leave it alone, since integers have stand-ins."""
        return repr(self)


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spills: int  # in registers of a thread


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor."""

    dtype: torch.dtype
    misalignment: int
    is_large: bool  # AMD's compiler gives smaller ones 32-bit offsets

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return 2**31 * self.is_large


@dataclass(frozen=True)
class AbsentDriver:
    """All that Triton asks of a driver until it launches."""

    target: Any

    def get_current_device(self) -> Any:
        return self.target

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


def recipe_of(launch: Launch, tensors: Sequence[Any]) -> Recipe:
    from triton.runtime import driver

    arguments, options = launch.compiler_input(tensors)
    found, target = gpu.describe(launch.device), driver.active.get_current_target()
    assert found is not None
    module, name = launch.kernel.function.fn.__module__, launch.kernel.name
    return Recipe(module, name, _detached(tuple(arguments)), (*options.items(),), target, found)


def load_compiler() -> None:
    from triton.runtime.cache import triton_key

    triton_key()  # a digest of all of Triton, which its first compilation would wait for


def compile_recipe(recipe: Recipe) -> Resources | None:
    """None if it does not fit."""
    from triton.runtime import driver

    driver.set_active(AbsentDriver(recipe.target))
    kernel = getattr(importlib.import_module(recipe.module), recipe.kernel)
    binary = compile_function(kernel, recipe.arguments, dict(recipe.options))
    try:
        check_fit(binary, recipe.gpu)
    except DoesNotFitError:
        return None
    return resources_of(binary)


def resources_of(binary: Any) -> Resources:
    if "amdgcn" in binary.asm:
        registers, spills = (
            _number(rf"\.vgpr{x}_count:\s+(\d+)", binary.asm["amdgcn"]) for x in ("", "_spill")
        )
    else:
        usage = dump_cubin(binary, "-res-usage")
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage) // 4
    return Resources(binary.metadata.shared, registers, spills)


def dump_cubin(binary: Any, what: str) -> str:
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, what, path], text=True)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _detached(x: Any) -> Any:
    if isinstance(x, tuple):  # also a named record, such as a mask's or a cache's
        return record_like(x, map(_detached, x))
    if isinstance(x, Tensor):
        return _Pointer(x.dtype, x.data_ptr() % 16, x.untyped_storage().nbytes() >= 2**31)
    if isinstance(getattr(x, "base", None), Tensor):  # a TMA descriptor
        x = copy.copy(x)
        x.base = _detached(x.base)
    return x
