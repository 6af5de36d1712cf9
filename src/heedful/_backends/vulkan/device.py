"""An open adapter: its limits, its pipelines, and the buffers that every call shares."""

import contextlib
import importlib
import math
import struct
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from heedful._backends.vulkan.adapters import Adapter
from heedful._backends.vulkan.read_back import Reader
from heedful._backends.vulkan.shaders import render
from heedful._spec.errors import UnsupportedError

MOST_BINDING_BYTES = 2**31 - 256  # shaders index with 32-bit integers
PIECE_BYTES = 2**28  # the most that a shared buffer grows to
LEAST_SHARED_BYTES = 2**16
# A desktop resets a GPU that spends about two seconds on one submission. These take a third of a
# second at 1 TFLOP/s and at 50 GFLOP/s.
DISCRETE_FLOPS, OTHER_FLOPS = 2**38, 2**34
SHARED_USAGES = {
    "inputs": "STORAGE|UNIFORM|COPY_DST",
    "results": "STORAGE|COPY_SRC",
    "parts": "STORAGE",
    "read_back": "MAP_READ|COPY_DST",
}


class Limits(NamedTuple):
    binding_bytes: int
    texture_size: int  # along each axis
    workgroups: int  # along each axis of a dispatch
    threads: int
    workgroup_bytes: int
    flops: int  # of one submission
    storage_buffers: int  # that one shader may bind

    @property
    def piece_bytes(self) -> int:
        return min(self.binding_bytes, PIECE_BYTES)


class Device:
    """Hold `lock` from the first use of a shared buffer to the last."""

    def __init__(self, adapter: Adapter) -> None:
        features = {"subgroup", "timestamp-query"} & set(adapter._handle.features)
        self.adapter = adapter
        try:
            self.gpu = adapter._handle.request_device_sync(required_features=sorted(features))
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise UnsupportedError(
                f"back end vulkan cannot open {adapter.name}: {reason}"
            ) from error
        self.queue, self.reader = self.gpu.queue, Reader(self.gpu)
        self.lock = threading.RLock()
        self.limits = _limits_of(self.gpu.limits, adapter)
        self.has_subgroups, self.flushes_subnormals = self._probe("subgroup" in features)
        self.shared: dict[str, Any] = {}
        self.queries: Any = None  # the last texture of queries, which the next step uses again
        self.generation = 0  # changes when a shared buffer is replaced
        self.stopwatch: Stopwatch | None = None
        self._pipelines: dict[Hashable, Any] = {}
        self._layouts: dict[Hashable, Any] = {}
        for name in SHARED_USAGES:
            self.reserve(name, LEAST_SHARED_BYTES)

    def reserve(self, name: str, size: int) -> Any:
        """A shared buffer of at least this size. A new one is empty."""
        old = self.shared.get(name)
        if old is None or old.size < size:
            rounded = max(size, min(1 << (size - 1).bit_length(), self.limits.piece_bytes))
            self.generation += 1  # first, so that no interrupt leaves a bind group on the old one
            self.shared[name] = self.gpu.create_buffer(size=rounded, usage=SHARED_USAGES[name])
            if old is not None:
                old.destroy()  # stale bind groups would keep it alive
        return self.shared[name]

    def forget_results(self) -> None:
        """So that a shader which writes nothing cannot pass off the last one's as its own."""
        for name in ("results", "parts"):
            self.shared.pop(name).destroy()
            self.reserve(name, LEAST_SHARED_BYTES)

    def layout(self, kinds: tuple[str, ...]) -> Any:
        """Of a bind group. A kind is a type of buffer, "texture", or a written texture's format."""
        if kinds not in self._layouts:
            entries = [
                {"binding": place, "visibility": "COMPUTE", **_binding(kind)}
                for place, kind in enumerate(kinds)
                if kind
            ]
            self._layouts[kinds] = self.gpu.create_bind_group_layout(entries=entries)
        return self._layouts[kinds]

    def bind(self, kinds: tuple[str, ...], resources: list[Any]) -> Any:
        entries = [
            {"binding": place, "resource": resource}
            for place, resource in enumerate(resources)
            if kinds[place]
        ]
        return self.gpu.create_bind_group(layout=self.layout(kinds), entries=entries)

    def pipeline(self, shader: str, kinds: tuple[str, ...], **values: Hashable) -> Any:
        key = shader, kinds, self.flushes_subnormals, *values.values()
        if key not in self._pipelines:
            # Other values may give the same source, as do head dims with the same padding.
            source = render(shader, flushes_subnormals=self.flushes_subnormals, **values)
            if (source, kinds) not in self._pipelines:
                layout = self.gpu.create_pipeline_layout(bind_group_layouts=[self.layout(kinds)])
                self._pipelines[source, kinds] = self._compile(source, layout)
            self._pipelines[key] = self._pipelines[source, kinds]
        return self._pipelines[key]

    def grid(self, workgroups: int) -> tuple[int, int]:
        """For shaders that number their workgroups line by line, and ignore the spare ones."""
        lines = -(-workgroups // self.limits.workgroups)
        return -(-workgroups // lines), lines

    @contextlib.contextmanager
    def timed(self) -> Iterator[list[float]]:
        """Gives the seconds that the device spends on each submission inside the block."""
        if "timestamp-query" not in self.gpu.features:
            raise UnsupportedError(f"back end vulkan cannot read a clock on {self.adapter.name}")
        with self.lock:
            self.stopwatch = Stopwatch(self.gpu)
            try:
                yield self.stopwatch.seconds
            finally:
                self.stopwatch = None

    def _compile(self, source: str, layout: Any) -> Any:
        module = self.gpu.create_shader_module(code=source)
        return self.gpu.create_compute_pipeline(layout=layout, compute={"module": module})

    def _probe(self, subgroups: bool) -> tuple[bool, bool]:
        """Whether subgroups are fit for use, and whether float16's subnormals read as zero."""
        given = struct.pack("3fI32x", -math.inf, math.nan, 0, 0x0001_7E00)
        numbers = self.gpu.create_buffer_with_data(data=given, usage="STORAGE|COPY_SRC")
        pipeline = self._compile(render("probe", subgroups=subgroups), "auto")
        entries = [{"binding": 0, "resource": numbers}]
        group = self.gpu.create_bind_group(
            layout=pipeline.get_bind_group_layout(0), entries=entries
        )
        encoder = self.gpu.create_command_encoder()
        commands = encoder.begin_compute_pass()
        commands.set_pipeline(pipeline)
        commands.set_bind_group(0, group)
        commands.dispatch_workgroups(1)
        commands.end()
        self.queue.submit([encoder.finish()])
        zero, one, subnormal, strays, *nans = self.queue.read_buffer(numbers, 16).cast("f")
        if (zero, one) != (0, 1) or not all(map(math.isnan, nans)):
            raise UnsupportedError(
                f"back end vulkan cannot use {self.adapter.name}, whose shaders lose infinities "
                "or NaN"
            )
        return subgroups and strays == 0, subnormal == 0


class Stopwatch:
    """Timestamps around a compute pass."""

    def __init__(self, gpu: Any) -> None:
        lib = importlib.import_module("wgpu.backends.wgpu_native").lib
        self.seconds: list[float] = []
        self._queue = gpu.queue
        self._stamps = gpu.create_query_set(type="timestamp", count=2)
        self._ticks = gpu.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
        # wgpu has no public way to the length of a tick.
        self._tick = 1e-9 * lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)
        self.writes = {
            "query_set": self._stamps,
            "beginning_of_pass_write_index": 0,
            "end_of_pass_write_index": 1,
        }

    def resolve(self, encoder: Any) -> None:
        encoder.resolve_query_set(self._stamps, 0, 2, self._ticks, 0)

    def record(self) -> None:
        start, stop = self._queue.read_buffer(self._ticks).cast("Q")
        self.seconds.append((stop - start) * self._tick)


_devices: dict[int, Device] = {}
_opening = threading.Lock()


def open_device(adapter: Adapter) -> Device:
    with _opening:
        if adapter.index not in _devices:
            _devices[adapter.index] = Device(adapter)
        return _devices[adapter.index]


def _limits_of(limits: dict[str, int], adapter: Adapter) -> Limits:
    binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
    return Limits(
        min(binding // 256 * 256, MOST_BINDING_BYTES),
        limits["max-texture-dimension-3d"],
        limits["max-compute-workgroups-per-dimension"],
        min(limits[f"max-compute-{x}"] for x in ("invocations-per-workgroup", "workgroup-size-x")),
        limits["max-compute-workgroup-storage-size"],
        DISCRETE_FLOPS if adapter.kind == "discrete" else OTHER_FLOPS,
        limits["max-storage-buffers-per-shader-stage"],
    )


def _binding(kind: str) -> dict[str, Any]:
    if kind == "texture":
        return {"texture": {"sample_type": "uint", "view_dimension": "3d"}}
    if kind.endswith("uint"):
        return {"storage_texture": {"access": "write-only", "format": kind, "view_dimension": "3d"}}
    return {"buffer": {"type": kind}}
