"""The calls that a program makes, recorded for another process to make on scratch data."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from heedful._backends.shapes import is_traced
from heedful._backends.triton import allows_tf32
from heedful._backends.vulkan import adapters
from heedful._backends.vulkan.pool import Pool
from heedful._core.masks import compact_mask
from heedful._search.replays import REPLAYS
from heedful._tuning.keys import bucket

# The arguments whose values change no kernel's work. Masks, lengths and tables do, and are copied.
_DATA = {"q", "k", "v", "x", "new_k", "new_v", "d_out", "d_lse"}
_DATA |= {"k_scales", "k_offsets", "v_scales", "v_offsets"}
_RESULTS = {"out", "statistics"}  # a replay makes its own forward pass


class Blank(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int  # in elements

    def fill(self, device: torch.device, is_scale: bool) -> Tensor:
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        flat = torch.empty(self.misalignment + max(span, 0), dtype=self.dtype, device=device)
        if is_scale:
            flat.uniform_(0.01, 0.03)
        elif flat.is_floating_point():
            flat.normal_()
        else:
            flat.view(torch.uint8).random_().bitwise_and_(0xBF)  # no NaN among fp8 codes
        return flat.as_strided(self.shape, self.strides, self.misalignment)


class Call(NamedTuple):
    operator: str
    arguments: dict[str, Any]
    device: torch.device
    tf32: bool
    vulkan: tuple[int, str] | None  # the adapter and the storage

    def scratch(self) -> dict[str, Any]:
        """The arguments, with tensors of their own."""

        def make(name: str, x: Any) -> Any:
            if isinstance(x, Blank):
                return x.fill(self.device, name.endswith("_scales"))
            return x.to(self.device, copy=True) if isinstance(x, Tensor) else x

        return {name: make(name, x) for name, x in self.arguments.items()}


class Recorder(TorchDispatchMode):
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
        return Blank(tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16 // x.itemsize)
    return (compact_mask(x) if name == "mask" else x).detach().clone()


def _roughly(x: Any) -> Hashable:
    if isinstance(x, (Blank, Tensor)):
        # Head counts and dims are compiled in, so only the batch and the tokens are rounded.
        exact = (1, len(x.shape) - 1) if isinstance(x, Blank) else ()
        return x.dtype, *(n if axis in exact else bucket(n) for axis, n in enumerate(x.shape))
    return bucket(x) if type(x) is int else str(x)


def _on_host(x: Any) -> Any:
    return x.cpu() if isinstance(x, Tensor) else x
