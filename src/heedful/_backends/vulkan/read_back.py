"""Waiting for a buffer in the calling thread.

wgpu's own way wakes a second thread and sleeps, which costs a decoding step a third of its time.
"""

import importlib
import itertools
import time
from typing import Any

SPIN_SECONDS = 0.001  # a longer wait sleeps in the driver
_CALLBACK = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"


class Reader:
    """Of one device's MAP_READ buffers, one at a time."""

    def __init__(self, gpu: Any) -> None:
        native = importlib.import_module("wgpu.backends.wgpu_native")
        self._gpu, self._ffi, self._lib = gpu, native.ffi, native.lib
        # By a request's ticket, since an abandoned one is still answered later.
        self._outcomes: dict[Any, Any] = {}  # a status, or the Ctrl-C that came in its place
        self._tickets = itertools.count(1)
        self._callback = native.ffi.callback(
            _CALLBACK,
            lambda status, message, ticket, _: self._outcomes.update({ticket: status}),
            onerror=lambda kind, error, trace: self._outcomes.update(
                {self._request.userdata1: error}
            ),
        )
        fields = {"mode": native.lib.WGPUCallbackMode_AllowProcessEvents}
        self._request: Any = native.ffi.new(
            "WGPUBufferMapCallbackInfo *", fields | {"callback": self._callback}
        )

    def read(self, buffer: Any, size: int) -> bytearray:
        """Once all that was submitted is done. If it raises, the buffer may be left mapped."""
        lib, handle = self._lib, buffer._internal
        self._outcomes.clear()
        self._request.userdata1 = ticket = self._ffi.cast("void *", next(self._tickets))
        lib.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._request[0])
        sleeps_at = time.perf_counter() + SPIN_SECONDS
        while ticket not in self._outcomes:
            self._poll(waits=time.perf_counter() > sleeps_at)
        if isinstance(outcome := self._outcomes.pop(ticket), BaseException):
            raise outcome
        if outcome != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError(f"back end vulkan cannot read its results: status {outcome}")
        mapped = lib.wgpuBufferGetConstMappedRange(handle, 0, size)
        found = bytearray(self._ffi.buffer(mapped, size))
        lib.wgpuBufferUnmap(handle)
        return found

    def _poll(self, waits: bool) -> None:
        self._lib.wgpuDevicePoll(self._gpu._internal, waits, self._ffi.NULL)
