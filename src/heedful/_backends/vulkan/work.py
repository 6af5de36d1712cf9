"""One round trip to the device: one upload, a few dispatches, and one read-back."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.vulkan.device import Device
from heedful._backends.vulkan.shaders import Params, WriteParams

PARAMS_BYTES = 256  # no adapter wants a uniform buffer aligned more coarsely
PLACES = {Params: 0, WriteParams: PARAMS_BYTES}  # at the head of the inputs
_PACKERS = {
    record: struct.Struct(
        "".join("f" if x is float else "i" for x in record.__annotations__.values())
    )
    for record in PLACES
}


class Dispatch(NamedTuple):
    pipeline: Any
    bindings: Callable[[], Any]  # asked once the shared buffers have their final sizes
    grid: tuple[int, ...]


def bytes_of(x: Tensor) -> Any:
    """A view, valid while the contiguous tensor lives."""
    return (ctypes.c_char * x.nbytes).from_address(x.data_ptr())


class Work:
    """It has room for one write and one attention. Use it under the device's lock."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.dispatches: list[Dispatch] = []
        self._inputs = bytearray(2 * PARAMS_BYTES)

    def add(self, data: Any) -> int:
        """Put bytes among the inputs. Returns the word at which they start."""
        at = len(self._inputs)
        self._inputs += data
        self._inputs += bytes(-len(self._inputs) % 16)
        return at // 4

    def add_tensor(self, x: Tensor) -> int:
        dense = x.resolve_neg().contiguous()
        return self.add(bytes_of(dense))

    def set_params(self, params: Params | WriteParams) -> None:
        _PACKERS[type(params)].pack_into(self._inputs, PLACES[type(params)], *params)

    def submit(self, result_bytes: int = 0) -> None:
        """Start the dispatches so far. The inputs stay on the device for more."""
        device, stopwatch = self.device, self.device.stopwatch
        device.queue.write_buffer(device.reserve("inputs", len(self._inputs)), 0, self._inputs)
        del self._inputs[2 * PARAMS_BYTES :]
        encoder = device.gpu.create_command_encoder()
        commands = encoder.begin_compute_pass(timestamp_writes=stopwatch and stopwatch.writes)
        bound = None
        for pipeline, bindings, grid in self.dispatches:
            commands.set_pipeline(pipeline)
            if bindings is not bound:
                commands.set_bind_group(0, (bound := bindings)())
            commands.dispatch_workgroups(*grid)
        commands.end()
        self.dispatches.clear()
        if result_bytes:
            read_back = device.reserve("read_back", result_bytes)
            encoder.copy_buffer_to_buffer(device.shared["results"], 0, read_back, 0, result_bytes)
        if stopwatch:
            stopwatch.resolve(encoder)
        device.queue.submit([encoder.finish()])
        if stopwatch:
            stopwatch.record()

    def finish(self, result_bytes: int) -> Tensor:
        """Submit, wait, and return so much of the results, as float32."""
        self.submit(result_bytes)
        # An interrupt drops the buffer: wgpu ends the process if a mapped one is submitted.
        read_back = self.device.shared.pop("read_back")
        found = self.device.reader.read(read_back, result_bytes)
        self.device.shared["read_back"] = read_back
        return torch.frombuffer(found, dtype=torch.float32)
