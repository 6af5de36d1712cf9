"""The machine's Vulkan adapters, and which one a thread has chosen."""

import contextlib
import functools
import importlib
import os
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from heedful._backends.vulkan.shaders import STORAGES
from heedful._spec.errors import UnsupportedError

VARIABLE = "HEEDFUL_VULKAN_ADAPTER"
OLDEST_WGPU = (0, 33)
# By wgpu's names, best first.
KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "VirtualGPU": "virtual",
    "Unknown": "other",
    "CPU": "software",
}


@dataclass(frozen=True)
class Adapter:
    """A Vulkan device. `kind` is discrete, integrated, virtual, software or other."""

    index: int
    name: str
    kind: str
    driver: str
    _handle: Any = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.index}: {self.name} ({self.kind})"


class _Choice:
    """Of the running thread or asyncio task."""

    _adapter: ContextVar[Adapter | None] = ContextVar("heedful_adapter", default=None)
    _storage: ContextVar[str] = ContextVar("heedful_storage", default="buffer")

    @property
    def adapter(self) -> Adapter | None:
        return self._adapter.get()

    @adapter.setter
    def adapter(self, adapter: Adapter | None) -> None:
        self._adapter.set(adapter)

    @property
    def storage(self) -> str:
        return self._storage.get()

    @storage.setter
    def storage(self, storage: str) -> None:
        self._storage.set(storage)


chosen = _Choice()


@functools.cache
def find_adapters() -> tuple[Adapter, ...] | str:
    """The adapters, or the reason why there are none."""
    install = "pip install 'heedful[vulkan]'"
    try:
        wgpu = importlib.import_module("wgpu")
        if wgpu.version_info[:2] < OLDEST_WGPU:
            return f"needs wgpu 0.33 or newer, and found {wgpu.__version__}: {install}"
        extras = importlib.import_module("wgpu.backends.wgpu_native.extras")
    except (ImportError, OSError, RuntimeError) as error:
        return f"needs the wgpu package ({error}): {install}"
    # Or wgpu would offer OpenGL. It raises if the program uses wgpu already, hence the filter.
    with contextlib.suppress(RuntimeError):
        extras.set_instance_extras(backends=["Vulkan"])
    handles = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] == "Vulkan"]
    if not handles:
        return (
            "finds no Vulkan driver: install your GPU's, which for Intel and AMD on Debian or "
            "Ubuntu is mesa-vulkan-drivers"
        )
    return tuple(
        Adapter(index, x.info["device"], _kind_of(x), x.info["description"], x)
        for index, x in enumerate(handles)
    )


def all_adapters() -> tuple[Adapter, ...]:
    if isinstance(found := find_adapters(), str):
        raise UnsupportedError(f"back end vulkan {found}")
    return found


def named_adapter(name: str, wanted: object) -> Adapter:
    """By its index, its kind, or a part of its name."""
    if isinstance(wanted, bool) or not isinstance(wanted, (Adapter, int, str)):
        raise TypeError(
            f"{name}: expected an adapter, an index or a name, found {type(wanted).__name__}"
        )
    adapters, text = all_adapters(), str(wanted).lower()
    for adapter in adapters:
        if text.isdecimal():
            matches = int(text) == adapter.index
        else:
            matches = wanted == adapter or text == adapter.kind or text in adapter.name.lower()
        if matches and text:
            return adapter
    raise ValueError(f"{name}: expected one of {'; '.join(map(str, adapters))}, found {wanted!r}")


def current_adapter() -> Adapter:
    if chosen.adapter is not None:
        return chosen.adapter
    if wanted := os.environ.get(VARIABLE):
        try:
            return named_adapter(VARIABLE, wanted)
        except ValueError as error:  # no argument of the call is at fault
            raise UnsupportedError(f"back end vulkan cannot follow {error}") from None
    best = min(all_adapters(), key=lambda x: list(KINDS.values()).index(x.kind))
    if best.kind == "software":
        raise UnsupportedError(
            f"back end vulkan finds only a software adapter, {best.name}, which is slower than "
            f"the CPU's own back end: install your GPU's Vulkan driver, or choose it with "
            f"heedful.vulkan.use('software') or {VARIABLE}=software"
        )
    return best


def check_storage(storage: object) -> str:
    if not isinstance(storage, str) or storage not in STORAGES:
        raise ValueError(f"storage: expected 'buffer' or 'texture', found {storage!r}")
    return storage


def _kind_of(handle: Any) -> str:
    return KINDS.get(handle.info["adapter_type"], "other")
