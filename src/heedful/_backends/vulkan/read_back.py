"""Waiting for a buffer in the calling thread.

wgpu's own way wakes a second thread and sleeps, which costs a decoding step a third of its time.
"""

import importlib
import time
from typing import Any

SPIN_SECONDS = 0.001  # a longer wait sleeps in the driver
_CALLBACK = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"


class Reader:
    """Of one device's MAP_READ buffers, one at a time."""

    def __init__(self, gpu: Any) -> None:
        native = importlib.import_module("wgpu.backends.wgpu_native")
        self._gpu, self._ffi, self._lib = gpu, native.ffi, native.lib
        self._outcomes: list[Any] = []  # a status, or the Ctrl-C that came in its place
        self._callback = native.ffi.callback(
            _CALLBACK,
            lambda status, *_: self._outcomes.append(status),
            onerror=lambda kind, error, trace: self._outcomes.append(error),
        )
        fields = {"mode": native.lib.WGPUCallbackMode_AllowProcessEvents}
        self._request = native.ffi.new(
            "WGPUBufferMapCallbackInfo *", fields | {"callback": self._callback}
        )

    def read(self, buffer: Any, size: int) -> bytearray:
        """Once all that was submitted is done."""
        lib, handle = self._lib, buffer._internal
        lib.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._request[0])
        try:
            sleeps_at = time.perf_counter() + SPIN_SECONDS
            while not self._outcomes:
                self._poll(waits=time.perf_counter() > sleeps_at)
            if isinstance(outcome := self._outcomes[-1], BaseException):
                raise outcome
            if outcome != lib.WGPUMapAsyncStatus_Success:
                raise RuntimeError(f"back end vulkan cannot read its results: status {outcome}")
            mapped = lib.wgpuBufferGetConstMappedRange(handle, 0, size)
            return bytearray(self._ffi.buffer(mapped, size))
        finally:
            lib.wgpuBufferUnmap(handle)  # which also ends a request that is still open
            self._outcomes.clear()

    def _poll(self, waits: bool) -> None:
        self._lib.wgpuDevicePoll(self._gpu._internal, waits, self._ffi.NULL)
