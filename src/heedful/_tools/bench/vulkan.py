"""Measuring on the chosen Vulkan adapter, by its own clock."""

import itertools
import time
from collections.abc import Sequence

from heedful._backends.vulkan.adapters import current_adapter
from heedful._backends.vulkan.device import Device, open_device
from heedful._tools.bench import timing

# Vulkan does not tell the size of a GPU's caches. This is four times an H100's L2, and more.
COLD_BYTES = 2**28
MOST_COPIES = 64
COPY_LAPS = 16


def current_device() -> Device:
    return open_device(current_adapter())


def device_timer(calls: Sequence[timing.Call]) -> timing.Timer:
    """Of the calls' shaders, made in turn. Uploads, read-backs and host time are left out."""
    device, turns = current_device(), itertools.cycle(calls)

    def timer(repetitions: int) -> float:
        with device.timed() as seconds:
            for call in itertools.islice(turns, repetitions):
                call()
        return sum(seconds) / repetitions

    return timer


def cold_copies(bytes_read: int) -> int:
    """How many copies of a cache to go round, so that each call finds its own cold."""
    if current_adapter().kind == "software":
        return 1
    return min(-(-COLD_BYTES // bytes_read), MOST_COPIES)


def copy_rate() -> float:
    """Bytes a second, read and written together, when the device copies a large buffer."""
    device = current_device()
    size = min(timing.COPY_BYTES, device.limits.piece_bytes)
    source, target = (device.gpu.create_buffer(size=size, usage="COPY_SRC|COPY_DST") for _ in "st")

    def seconds(laps: int) -> float:
        encoder = device.gpu.create_command_encoder()
        for _ in range(laps):
            encoder.copy_buffer_to_buffer(source, 0, target, 0, size)
        start = time.perf_counter()
        device.queue.submit([encoder.finish()])
        device.queue.on_submitted_work_done_sync()
        return time.perf_counter() - start

    seconds(1)  # the first use clears them
    return 2 * size * COPY_LAPS / seconds(COPY_LAPS)
