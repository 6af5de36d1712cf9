"""The calls that a program makes, recorded for another process to make on scratch data."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.triton import allows_tf32
from heedful._backends.vulkan import adapters
from heedful._backends.vulkan.pool import Pool
from heedful._runtime.shapes import is_traced
from heedful._runtime.tuning.keys import bucket
from heedful._spec import torch_private as private
from heedful._spec.masks import compact_mask
from heedful._tools.search.replays import REPLAYS

# The arguments whose values change no kernel's work. Masks, lengths and tables do, and are copied.
_DATA = {"q", "k", "v", "x", "new_k", "new_v", "d_out", "d_lse"}
_DATA |= {"k_scales", "k_offsets", "v_scales", "v_offsets"}
_RESULTS = {"out", "statistics", "remainder"}  # a replay makes its own forward pass


class Blank(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    address: int | None  # None if it lay on a Vulkan device

    @property
    def nbytes(self) -> int:
        """From its first entry to its last."""
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return max(span, 0) * self.dtype.itemsize

    def fill(self, memory: Tensor, is_scale: bool) -> Tensor:
        flat = memory.view(self.dtype)
        x = flat.as_strided(self.shape, self.strides)
        if is_scale:  # it may lie between the rows of its codes
            x[tuple(slice(None if step else 1) for step in self.strides)].uniform_(0.01, 0.03)
        elif flat.is_floating_point():
            flat.normal_()
        else:
            memory.random_().bitwise_and_(0xBF)  # no NaN among fp8 codes
        return x


def _allocate(blanks: dict[str, Blank], device: torch.device) -> dict[str, Tensor]:
    """Bytes that overlap and are aligned as the originals were, so that they are read as fast."""
    groups: list[dict[str, slice]] = []
    end = 0
    for name, x in sorted(blanks.items(), key=lambda pair: pair[1].address or 0):
        start = x.address or 0
        if x.address is None or start >= end:
            groups.append({})
        groups[-1][name] = slice(start, start + x.nbytes)
        end = max(end, 0 if x.address is None else start + x.nbytes)
    found: dict[str, Tensor] = {}
    for places in groups:
        first = min(x.start for x in places.values()) // 16 * 16
        size = max(x.stop for x in places.values()) - first
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        found |= {name: memory[x.start - first : x.stop - first] for name, x in places.items()}
    return found


class Call(NamedTuple):
    operator: str
    arguments: dict[str, Any]
    device: torch.device
    tf32: bool
    vulkan: tuple[int, str] | None  # the adapter and the storage

    def scratch(self) -> dict[str, Any]:
        """The arguments, with tensors of their own."""
        blanks = {name: x for name, x in self.arguments.items() if isinstance(x, Blank)}
        memory = _allocate(blanks, self.device)
        made = {
            name: blanks[name].fill(memory[name], name.endswith("_scales"))
            for name in sorted(blanks, key=lambda name: name.endswith("_scales"))
        }
        return {
            name: x.to(self.device, copy=True) if isinstance(x, Tensor) else made.get(name, x)
            for name, x in self.arguments.items()
        }


class Recorder(private.DispatchMode):
    """Of calls that differ only a little in their sizes, it keeps the last."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: dict[Hashable, Call] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace == "heedful" and func._opname in REPLAYS and _is_real(args[0]):
            self.note(func, args)
        return func(*args, **(kwargs or {}))

    def note(self, operator: Any, given: Sequence[Any], pool: Pool | None = None) -> None:
        """`pool` is that of a cache on a Vulkan device."""
        named = zip((x.name for x in operator._schema.arguments), given, strict=False)
        arguments = {name: _kept(name, x) for name, x in named}
        if "deterministic" in arguments:
            arguments["deterministic"] |= torch.are_deterministic_algorithms_enabled()
        vulkan = None
        if pool is not None:
            vulkan = pool.device.adapter.index, pool.storage
        elif arguments["backend"] == "vulkan":
            vulkan = adapters.current_adapter().index, adapters.chosen.storage
        call = Call(operator._opname, arguments, given[0].device, allows_tf32(), vulkan)
        self._calls[(call.operator, *map(_roughly, arguments.values()), *call[2:])] = call

    def calls(self) -> list[Call]:
        """The latest first, since a generation's later steps are its longer ones."""
        return [
            call._replace(arguments={name: _on_host(x) for name, x in call.arguments.items()})
            for call in reversed(self._calls.values())
        ]


def _is_real(x: Tensor) -> bool:
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_traced(x) or x.is_meta or capturing)


def _kept(name: str, x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if name in _RESULTS:
        return None
    if name in _DATA:
        return Blank(tuple(x.shape), x.stride(), x.dtype, None if x.is_meta else x.data_ptr())
    return (compact_mask(x) if name == "mask" else x).detach().clone()


def _roughly(x: Any) -> Hashable:
    if isinstance(x, (Blank, Tensor)):
        # Head counts and dims are compiled in, so only the batch and the tokens are rounded.
        exact = (1, len(x.shape) - 1) if isinstance(x, Blank) else ()
        return x.dtype, *(n if axis in exact else bucket(n) for axis, n in enumerate(x.shape))
    return bucket(x) if type(x) is int else str(x)


def _on_host(x: Any) -> Any:
    return x.cpu() if isinstance(x, Tensor) else x
