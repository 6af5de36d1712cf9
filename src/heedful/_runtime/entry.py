"""The shortest way from tensors to a loaded kernel.

Between them Triton has three layers of Python, and asks the driver about each tensor's memory. That
is half of a small call's host time, and fails for memory that `cudaMallocAsync` hands out while a
graph is captured. `Launch` has checked the tensors already. So for each binary one function is
written here, which hands their addresses straight to Triton's compiled launcher.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from heedful._runtime.descriptors import encoder_for

# Takes the number of programs, the stream, the descriptors, the scalars, and then the tensors.
Entry = Callable[..., None]

_PROGRAMS, _STREAM, _OPERANDS = 2**30 + 1, 2**30 + 2, object()


def entry_of(binary: Any, tensors: Sequence[Any], described: int) -> Entry | None:
    """The first so many tensors have descriptors. None for a Triton that is built otherwise."""
    if not hasattr(binary, "heedful_entry"):
        binary.heedful_entry = _write_entry(binary, tensors, described)
    return binary.heedful_entry  # type: ignore[no-any-return]


def addresses(tensors: Sequence[Any]) -> list[Any]:
    return [
        x if x is None else tuple(addresses(x)) if isinstance(x, tuple) else x.data_ptr()
        for x in tensors
    ]


def _write_entry(binary: Any, tensors: Sequence[Any], described: int) -> Entry | None:
    launch, metadata = binary.run.launch, binary.metadata
    if inspect.isfunction(launch):  # the layer that encodes descriptors
        launch = inspect.getclosurevars(launch).nonlocals.get("launcher")
    needs = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
    if launch is None or any(getattr(metadata, x, None) for x in needs):
        return None
    # What else the launcher takes differs between releases and vendors, so one call is recorded.
    recorded: list[Any] = []
    recorder = copy.copy(binary.run)
    recorder.launch = lambda *arguments: recorded.extend(arguments)
    handles = binary.function, binary.packed_metadata
    recorder(_PROGRAMS, 1, 1, _STREAM, *handles, None, None, None, _OPERANDS)

    names = {"launch": launch}
    spelt = [_spell(x, f"x{place}") for place, x in enumerate(tensors)]
    for number, place in enumerate(x for x in range(described) if tensors[x] is not None):
        names[f"encode{place}"] = encoder_for(metadata.tensordesc_meta[number])
        spelt[place] = f"*encode{place}(descriptors[{place}], {spelt[place]})"
    operands = f"{', '.join(spelt)}, *scalars"
    variables = {id(_PROGRAMS): "programs", id(_STREAM): "stream", id(_OPERANDS): operands}
    arguments = []
    for place, x in enumerate(recorded):
        names[name := f"fixed{place}"] = x
        is_packed = isinstance(x, tuple) and any(item is _OPERANDS for item in x)
        arguments.append(f"({operands})" if is_packed else variables.get(id(x), name))
    parameters = ", ".join(f"x{place}" for place in range(len(tensors)))
    source = f"lambda programs, stream, descriptors, scalars, {parameters}: "
    return eval(f"{source}launch({', '.join(arguments)})", names)  # type: ignore[no-any-return]


def _spell(x: Any, name: str) -> str:
    """Which tensors are None is compiled into a binary, so it is the same at every call."""
    if isinstance(x, tuple):
        return (
            f"({''.join(_spell(item, f'{name}[{place}]') + ', ' for place, item in enumerate(x))})"
        )
    return "None" if x is None else f"{name}.data_ptr()"
