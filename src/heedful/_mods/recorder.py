"""Writes down the ATen operations that PyTorch makes of a function, as a program's steps.

Each value is a tensor of one entry, and is known by its address, which its views share.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._mods.program import COMPARISONS, Builder
from heedful._mods.rewrites import REWRITES, decompositions
from heedful._spec import torch_private as private

_CONSTANTS = (
    "scalar_tensor", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like", "new_full",
    "new_zeros", "new_ones",
)  # fmt: skip
_CASTS = ("_to_copy", "convert_element_type", "clone", "lift_fresh_copy", "sum", "conj_physical")
_ON_BOOLEANS = {
    "add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"
}  # fmt: skip
_NARROW = {torch.int8: (-128, 255), torch.uint8: (0, 255), torch.int16: (-32768, 65535)}


class UntraceableError(Exception):
    """It holds the name of an ATen operation."""


def kind_of(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise UntraceableError("complex numbers")
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


class Recorder(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.builder = Builder()
        self._values: dict[int, tuple[Tensor, int]] = {}  # the tensor keeps its address taken

    def value(self, step: int, dtype: torch.dtype, shape: Any = (1,)) -> Tensor:
        """A tensor that stands for a step. It is 1, by which integers can be divided."""
        dtype = torch.float32 if dtype.is_floating_point else dtype
        x = torch.ones(shape, dtype=dtype, device="cpu")
        self._values[x.data_ptr()] = x, step
        return x

    def step_of(self, x: Any) -> int:
        """Call it with this mode off."""
        if isinstance(x, Tensor):
            if (known := self._values.get(x.data_ptr())) is not None:
                return known[1]
            x = x.item()
        return self.builder.constant(x)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = self._record(function, arguments, keywords or {})
        if not isinstance(result, tuple) and (
            not isinstance(result, Tensor) or result.numel() != 1
        ):
            raise UntraceableError(function.overloadpacket.__name__)
        return result

    def _record(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = function.overloadpacket.__name__
        if "device" in keywords:
            keywords = keywords | {"device": torch.device("cpu")}
        if name in _CONSTANTS or (function.is_view and function is not torch.ops.aten.view.dtype):
            return function(*arguments, **keywords)
        if name.endswith("_") and not name.endswith("__"):  # derivatives' formulas work in place
            with self:
                result = getattr(torch.ops.aten, name[:-1])(*arguments, **keywords)
            self._values[arguments[0].data_ptr()] = arguments[0], self.step_of(result)
            return arguments[0]
        example = function(*arguments, **keywords)
        if isinstance(example, tuple) and function in decompositions():
            with self:
                return decompositions()[function](*arguments, **keywords)
        if not isinstance(example, Tensor) or example.numel() != 1:
            raise UntraceableError("item" if name == "_local_scalar_dense" else name)
        if name in _CASTS:
            step = self.builder.cast(self.step_of(arguments[0]), kind_of(example.dtype))
            if example.dtype in (torch.float16, torch.bfloat16):
                step = self.builder.apply(str(example.dtype).removeprefix("torch."), step)
            elif example.is_floating_point() and example.itemsize == 1:
                raise UntraceableError(f"a cast to {example.dtype}")
        elif (step := self._rewritten(function, name, arguments, keywords)) is None:  # type: ignore[assignment]
            step = self._pointwise(function, name, arguments, kind_of(example.dtype))
        return self.value(self.wrapped(step, example.dtype), example.dtype, example.shape)

    def _rewritten(self, function: Any, name: str, arguments: Any, keywords: Any) -> int | None:
        rewrite = REWRITES.get(name) or decompositions().get(function)
        if rewrite is None:
            return None
        with self:
            result = rewrite(*arguments, **keywords)
        return None if result is NotImplemented else self.step_of(result)

    def _pointwise(self, function: Any, name: str, arguments: Any, kind: str) -> int:
        builder = self.builder
        if name in ("add", "sub"):
            arguments = arguments[:2]  # the third is an `alpha` of 1
        elif name not in REWRITES:
            takes_values = all(isinstance(x, (Tensor, bool, int, float)) for x in arguments)
            if torch.Tag.pointwise not in function.tags or not takes_values:
                raise UntraceableError(name)
        operands = [self.step_of(x) for x in arguments]
        common = kind
        if kind == "bool" and not name.startswith("bitwise") and name not in _ON_BOOLEANS:
            kinds = {builder.steps[x].kind for x in operands}
            common = "float" if "float" in kinds else "int" if name in COMPARISONS else kind
        first = int(name == "where")
        operands[first:] = [builder.cast(x, common) for x in operands[first:]]
        return builder.add(
            _ON_BOOLEANS.get(name, name) if kind == "bool" else name, kind, *operands
        )

    def wrapped(self, step: int, dtype: torch.dtype) -> int:
        """Narrow integers wrap round, as they do in PyTorch."""
        builder = self.builder
        if dtype == torch.int32 and builder.steps[step].operation != "int32":
            return builder.apply("int32", step)
        if dtype not in _NARROW:
            return step
        least, bits = map(builder.constant, _NARROW[dtype])
        above = builder.apply("bitwise_and", builder.apply("sub", step, least), bits)
        return builder.apply("add", above, least)
