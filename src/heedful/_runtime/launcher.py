"""The one way that kernels are checked, compiled and launched.

A kernel's parameters are its tensors, then its scalars, then its constants. A `Launch` fixes all
but the tensors, checks them on its first call, and from then on goes straight to the binary.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from heedful._runtime import gpu
from heedful._runtime.compiler import compile_function
from heedful._runtime.descriptors import Descriptors, described
from heedful._runtime.entry import Entry, addresses, entry_of
from heedful._runtime.flat_entry import trace_launch
from heedful._runtime.shapes import address_of, is_traced, surely
from heedful._runtime.wide import Wide, WideSymbol
from heedful._spec.torch_private import current_gpu, current_stream

TENSOR_MEMORY_COLUMNS = 512  # on sm100


class DoesNotFitError(RuntimeError):
    """The compiled kernel needs more of something than the device has."""


@dataclass(frozen=True)
class Operand:
    """What a kernel requires of one of its tensors."""

    dtypes: Sequence[torch.dtype]
    ranks: Sequence[int]
    alignment: int = 1
    contiguous: bool = False
    optional: bool = False

    def why_not(self, x: Tensor | None, device: torch.device) -> str | None:
        if x is None:
            return None if self.optional else "expected a tensor, found None"
        if x.device != device:
            return f"expected device {device}, found {x.device}"
        if x.dtype not in self.dtypes:
            return f"expected {' or '.join(map(str, self.dtypes))}, found {x.dtype}"
        if x.dim() not in self.ranks:
            return f"expected {' or '.join(map(str, self.ranks))} dimensions, found {x.dim()}"
        if not surely(address_of(x) % self.alignment == 0):
            return f"expected an address that is a multiple of {self.alignment} bytes"
        # Asking that of a traced tensor would make assumptions about its sizes.
        if self.contiguous and not is_traced(x) and not x.is_contiguous():
            return f"expected a contiguous tensor, found strides {x.stride()}"
        return None


# By parameter: an `Operand`, or a named record of operands and of further records. For a record a
# launch is given any tuple of tensors in that order, and the kernel sees the record's names.
Operands = Mapping[str, Any]


@dataclass(frozen=True)
class Kernel:
    function: Any
    operands: Operands
    folds_integers: bool = False  # whether a traced launch compiles in those that are static

    def __post_init__(self) -> None:
        if list(self.operands) != self.function.arg_names[: len(self.operands)]:
            raise ValueError(f"kernel {self.name}: the operands are not its first parameters")

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)


class Launch:
    """`arguments` holds the scalars and CONSTANTS by name; `options` are the compiler's.

    The kernel takes its first tensors through `descriptors`.
    """

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        programs: int,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        descriptors: Descriptors = (),
    ) -> None:
        from triton import knobs

        self.kernel, self.device, self.programs = kernel, device, programs
        self._options, self._descriptors = options, descriptors
        self._names = kernel.function.arg_names[len(kernel.operands) :]
        self._values = tuple(arguments[name] for name in self._names)
        self._index = device.index
        self._profiler_hooks = knobs.runtime.launch_enter_hook
        self._binary: Any = None
        self._entry: Entry | None = None  # from the first call on
        self._plain: tuple[Any, ...] | None = None  # the values as the entry takes them

    def __call__(self, *tensors: Any) -> None:
        index = self._index
        if self._entry is None:
            self._first_call(tensors)
        elif current_gpu() != index:
            with torch.cuda.device(self.device):
                self(*tensors)
        else:
            if (values := self._plain) is None:
                values = self._plain = _without_names(self._values)
            hooked = getattr(self._profiler_hooks, "calls", True)
            entry, stream = self._with_hooks if hooked else self._entry, current_stream(index)
            try:
                entry(self.programs, stream, self._descriptors, values, *tensors)
            except RuntimeError as error:
                if "invalid device context" not in str(error):
                    raise
                # A new thread has no CUDA context to encode descriptors in until it makes a call.
                torch.cuda.current_stream().query()
                entry(self.programs, stream, self._descriptors, values, *tensors)

    def with_scalars(self, **scalars: Any) -> Self:
        """The same binary with other values, which must have the same types and fit them."""
        launch = object.__new__(type(self))  # quicker than `copy.copy`
        launch.__dict__ = self.__dict__.copy()
        launch._values = tuple(map(scalars.get, self._names, self._values))
        launch._plain = None
        return launch

    def resized(self, programs: int, descriptors: Descriptors, **scalars: Any) -> Self:
        """`with_scalars`, with another grid and other descriptors too."""
        launch = self.with_scalars(**scalars)
        launch.programs, launch._descriptors = programs, descriptors
        return launch

    def compiler_input(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Check the arguments, and return the kernel's arguments and options for compiling it."""
        scalars = self._check(tensors)
        traced = is_traced(tensors[0])
        tensors = self._named(tensors)
        operands = _dtypes_only(tensors) if traced else described(self._descriptors, tensors)
        return [*operands, *scalars], {"grid": (1,), "enable_fp_fusion": True, **self._options}

    def compile(self, tensors: Sequence[Any]) -> Any:
        """For any values of the scalars."""
        arguments, options = self.compiler_input(tensors)
        binary = compile_function(self.kernel.function, arguments, options)
        if (target := gpu.describe(self.device)) is not None:
            check_fit(binary, target)
        return binary

    def prepare(self, tensors: Sequence[Any]) -> None:
        """Do now whatever the first call could fail at."""
        if self._binary is None and _runs and not gpu.interpreting() and not is_traced(tensors[0]):
            from triton import OutOfResources

            with torch.cuda.device(self.device):
                binary = self.compile(tensors)
                try:
                    binary[(self.programs, 1, 1)]  # this loads it
                except OutOfResources as error:  # only the driver knows of registers
                    raise DoesNotFitError(f"kernel {self.kernel.name}: {error}") from error
            self._binary = binary

    def _first_call(self, tensors: Sequence[Any]) -> None:
        if not _runs:
            self._check(tensors)
        elif is_traced(tensors[0]):
            self.compile(tensors)  # Inductor could not step down to tiles that fit
            function, folds = self.kernel.function, self.kernel.folds_integers
            arguments = *self._named(tensors), *self._values
            trace_launch(function, self.programs, arguments, self._options, folds)
        elif gpu.interpreting():
            self._check(tensors)
            self.kernel.function[(self.programs,)](*self._named(tensors), *self._values)
        else:
            self.prepare(tensors)
            self._entry = (
                entry_of(self._binary, tensors, len(self._descriptors)) or self._with_hooks
            )
            self(*tensors)
        if _watched is not None:
            _watched.append((self, tensors))

    def _with_hooks(
        self, programs: int, stream: int, descriptors: Descriptors, scalars: Sequence[Any],
        *tensors: Any,
    ) -> None:  # fmt: skip
        count = len(descriptors)
        operands = described(descriptors, [*tensors[:count], *addresses(tensors[count:])])
        self._binary[(programs, 1, 1)](*operands, *scalars, stream=stream)

    def _check(self, tensors: Sequence[Any]) -> list[Any]:
        """Return the scalars and constants to compile with."""
        self._check_tensors(self.kernel.operands, tensors)
        return [
            value if name.isupper() else self._stand_in(name, value)
            for name, value in zip(self._names, self._values, strict=True)
        ]

    def _named(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(_as_declared, self.kernel.operands.values(), tensors))

    def _check_tensors(self, operands: Any, tensors: Sequence[Any]) -> None:
        by_name = operands if isinstance(operands, Mapping) else operands._asdict()
        for (name, operand), x in zip(by_name.items(), tensors, strict=True):
            if not isinstance(operand, Operand):
                self._check_tensors(operand, x)
            elif reason := operand.why_not(x, self.device):
                raise ValueError(f"kernel {self.kernel.name}, tensor {name}: {reason}")

    def _stand_in(self, name: str, value: Any) -> Any:
        """A value of the same type that Triton draws no conclusions from.

        It would otherwise compile again for integers that are 1, multiples of 16 or large, and
        inside tuples `do_not_specialize` does not stop that.
        """
        if isinstance(value, tuple):
            return record_like(value, (self._stand_in(name, item) for item in value))
        if isinstance(value, (Wide, WideSymbol)):
            return 2**40 + 3
        if isinstance(value, torch.SymInt):
            return 3
        if isinstance(value, int):
            if not -(2**31) <= value < 2**31:
                raise ValueError(f"kernel {self.kernel.name}, {name}: {value} exceeds 32 bits")
            return 3
        return value


_watched: list[tuple[Launch, Sequence[Any]]] | None = None
_runs = True


@contextlib.contextmanager
def watching(run: bool) -> Iterator[list[tuple[Launch, Sequence[Any]]]]:
    """List what new plans launch, in any thread. Without `run`, nothing is compiled or launched."""
    global _watched, _runs
    previous = _watched, _runs
    _watched, _runs = [], run
    try:
        yield _watched
    finally:
        _watched, _runs = previous


def check_fit(binary: Any, target: gpu.Gpu) -> None:
    columns = getattr(binary.metadata, "tmem_size", None) or 0
    for needed, most, what in (
        (binary.metadata.shared, target.shared_bytes, "bytes of shared memory"),
        (columns, TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ):
        if needed > most:
            raise DoesNotFitError(
                f"kernel {binary.name} needs {needed:,} {what}, and the device has {most:,}"
            )


def _without_names(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton's launcher takes several times as long to read a named record."""
    return tuple([_without_names(x) if isinstance(x, tuple) else x for x in values])


def _as_declared(operand: Any, x: Any) -> Any:
    return record_like(operand, map(_as_declared, operand, x)) if isinstance(operand, tuple) else x


def record_like(record: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return getattr(record, "_make", tuple)(items)


def _dtypes_only(operand: Any) -> Any:
    from triton.runtime.jit import MockTensor

    if isinstance(operand, tuple):
        return record_like(operand, map(_dtypes_only, operand))
    if operand is None:
        return None
    return MockTensor(torch.uint8 if operand.dtype == torch.bool else operand.dtype)
