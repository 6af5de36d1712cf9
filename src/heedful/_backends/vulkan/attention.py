"""Attention of a piece of a call over a slab: its sizes, its inputs and its dispatches."""

import functools
import itertools
import math
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.vulkan import slabs
from heedful._backends.vulkan.configs import Config, Weights
from heedful._backends.vulkan.device import Device
from heedful._backends.vulkan.pieces import Piece, fitting, mask_entries
from heedful._backends.vulkan.rows import encode
from heedful._backends.vulkan.shaders import Layouts, Params
from heedful._backends.vulkan.slabs import READ, WRITTEN, Plane, Slab
from heedful._backends.vulkan.work import Dispatch, Work
from heedful._runtime.shapes import cdiv
from heedful._spec.kv_source import Rows
from heedful._spec.options import Variant
from heedful._spec.problem import Problem

UNBOUNDED = 2**30  # as a side of a window: more than any length, and no sum overflows
# The blocks of a part. They bound a workgroup's time, and the rounding that builds up in its sums.
# lavapipe also ends an invocation's loops, silently, after 65,535 turns in all.
MOST_BLOCKS, MOST_EXACT_BLOCKS = 256, 64
INVARIANT_DECODE_BLOCKS = 8
MERGE_LANES, MERGE_TEAMS = 16, 8
# Shaders divide by the cap, which Vulkan defines only in this range.
SMALLEST, LARGEST = 2.0**-126, 2.0**126


def why_not_numbers(problem: Problem) -> str | None:
    if abs(problem.scale) > LARGEST or not SMALLEST <= (problem.variant.softcap or 1) <= LARGEST:
        return "takes a scale and a softcap within float32's range"
    return None


def needs_extras(problem: Problem) -> bool:
    """Shaders are built without the rarer options unless a call has one."""
    rarer = problem.tensors._replace(prefix=None, cu_seqlens_q=None, cu_seqlens_k=None)
    return rarer.has_options or problem.variant.softcap is not None


class Cut(NamedTuple):
    """How a piece is shared among workgroups."""

    tiles: int
    parts: int
    part_blocks: int
    merges: bool
    keys: int  # the most that one workgroup reads


class Attention:
    """What all calls with one signature share on one device."""

    def __init__(
        self, device: Device, layouts: Layouts, config: Config | Weights, variant: Variant,
        scale: float, invariant: bool = False, parts: int = 0, has_extras: bool = True,
        is_centred: bool = False,
    ) -> None:  # fmt: skip
        self.device, self.layouts, self.config = device, layouts, config
        self._invariant, self._parts = invariant, parts
        sides = variant.left, variant.right
        self._window = [UNBOUNDED if x is None else min(x, UNBOUNDED) for x in sides]
        self._numbers = (*self._window, scale, variant.softcap or 0.0, -math.inf)
        self._kinds = ("uniform", READ, *map(slabs.read_kind, layouts), WRITTEN, WRITTEN)
        exact = layouts.queries.dtype == "float32" or device.adapter.kind == "software"
        self._most_blocks = MOST_EXACT_BLOCKS if exact else MOST_BLOCKS
        pipeline = functools.partial(device.pipeline, kinds=self._kinds, has_extras=has_extras)
        self._pipeline = pipeline(
            config.shader, layouts=layouts, config=config, is_centred=is_centred
        )
        self._merge = pipeline("merge", lanes=MERGE_LANES, teams=MERGE_TEAMS)

    def pieces(self, piece: Piece) -> list[Piece]:
        """Raises if the adapter's limits allow no division."""
        return list(fitting(piece, self._why_too_large))

    def run(self, work: Work, slab: Slab, piece: Piece) -> None:
        """Fill the piece's results, after whatever `work` holds already."""
        device, cut = self.device, self._cut(piece)
        params = self._add_inputs(work, slab, piece, cut)
        queries = device.queries if self.layouts.queries.storage == "texture" else None
        bindings = functools.partial(slab.for_reading, self._kinds, queries)
        result_bytes, part_bytes = self._output_bytes(piece, cut)
        device.reserve("results", result_bytes)
        device.reserve("parts", part_bytes)

        workgroups = params.seq_heads * cut.tiles * cut.parts
        flops = 2 * self.config.rows * cut.keys * (self.layouts.keys.dim + self.layouts.values.dim)
        at_once = max(1, min(device.limits.workgroups, device.limits.flops // max(flops, 1)))
        for first in range(0, workgroups, at_once):
            if first:
                work.submit()
            work.set_params(params._replace(first_workgroup=first) if first else params)
            grid = (min(at_once, workgroups - first),)
            work.dispatches.append(Dispatch(self._pipeline, bindings, grid))
        if cut.merges:
            grid_2d = device.grid(self._merging_workgroups(piece))
            work.dispatches.append(Dispatch(self._merge, bindings, grid_2d))
        self._take_results(work.finish(result_bytes), piece)

    def _cut(self, piece: Piece) -> Cut:
        config, (_, heads, tokens, _) = self.config, piece.q.shape
        group = heads // piece.kv_heads
        tiles = cdiv(group * tokens, config.rows)
        if isinstance(config, Weights):
            return Cut(tiles, 1, 0, False, piece.longest)
        block = config.block(self.layouts)
        window = cdiv(sum(self._window) + cdiv(config.rows, group) + 1, block) + 1
        blocks = [min(cdiv(x.length, block), window + cdiv(x.prefix, block)) for x in piece.seqlens]
        most = max(1, *blocks)
        if self._invariant:
            part_blocks = INVARIANT_DECODE_BLOCKS
        elif self._parts:
            part_blocks = cdiv(most, self._parts)
        else:
            part_blocks = cdiv(sum(blocks) * piece.kv_heads * tiles, config.workgroups)
        part_blocks = max(1, min(part_blocks, most, self._most_blocks))
        parts = cdiv(most, part_blocks)
        return Cut(tiles, parts, part_blocks, parts > 1 or self._invariant, part_blocks * block)

    def _merging_workgroups(self, piece: Piece) -> int:
        return math.prod(piece.q.shape[:3]) * cdiv(self.layouts.values.vectors, MERGE_LANES)

    def _result_shape(self, piece: Piece) -> tuple[int, int]:
        """A head's rows, and a row's floats. The last four hold `lse`."""
        tokens = piece.q.shape[2]
        if isinstance(self.config, Weights):
            return 4 * cdiv(tokens, 4), 4 * cdiv(piece.longest, 4) + 4
        return tokens, 4 * self.layouts.values.vectors + 4

    def _output_bytes(self, piece: Piece, cut: Cut) -> tuple[int, int]:
        """Of the results and of the parts."""
        size = 4 * len(piece.seqlens) * piece.q.shape[1] * math.prod(self._result_shape(piece))
        return size, size * cut.parts * cut.merges

    def _why_too_large(self, piece: Piece) -> str | None:
        limits, rows = self.device.limits, math.prod(piece.q.shape[:3])
        # Half of the inputs is left for new tokens.
        inputs = 2 * (rows * self.layouts.queries.nbytes + piece.option_bytes() + 1024)
        cut = self._cut(piece)
        if max(inputs, *self._output_bytes(piece, cut)) > limits.piece_bytes:
            return f"inputs or results exceed the binding limit of {limits.piece_bytes:,} bytes"
        if cut.merges and self._merging_workgroups(piece) > limits.workgroups**2:
            return f"results exceed the dispatch limit of {limits.workgroups:,} workgroups"
        reason = slabs.why_too_large(self.layouts.queries, rows, limits)
        return reason and f"queries {reason}"

    def _add_inputs(self, work: Work, slab: Slab, piece: Piece, cut: Cut) -> Params:
        batch, heads, tokens, _ = piece.q.shape
        longest, layout = piece.longest, self.layouts.queries
        queries, queries_at, query_fold = encode(Rows(piece.q), None, layout), 0, 0
        if layout.storage == "texture":
            query_fold = self._upload_queries(queries.flatten(0, 2))
        else:
            queries_at = work.add_tensor(queries)
        alibi_at, sinks_at = (
            0 if x is None else work.add_tensor(x.float()) for x in (piece.alibi, piece.sinks)
        )
        centres_at = documents_at = 0
        if piece.centres is not None:
            centres_at = work.add_tensor(encode(Rows(piece.centres), None, layout))
        if piece.documents is not None and longest:
            documents_at = work.add_tensor(piece.documents[:, :longest])
        mask = [0] * 6
        if piece.mask is not None:
            entries = mask_entries(piece.mask, longest)
            strides = (x * (n > 1) for x, n in zip(entries.stride(), entries.shape, strict=True))
            mask = [work.add_tensor(entries), entries.dtype == torch.bool, *strides]
        return Params._make((
            0, batch * piece.kv_heads, piece.kv_heads, heads // piece.kv_heads, tokens, cut.tiles,
            cut.parts, cut.part_blocks, cut.merges, piece.first_seq_head, slab.capacity, slab.fold,
            query_fold, *self._numbers,
            work.add(array("i", itertools.chain.from_iterable(piece.seqlens))), queries_at,
            centres_at, alibi_at, sinks_at, documents_at, *mask, longest,
            self.layouts.values.vectors,
        ))  # fmt: skip

    def _upload_queries(self, rows: Tensor) -> int:
        plane: Plane | None = self.device.queries
        layout = self.layouts.queries
        if plane is None or plane.layout != layout or not 0 <= plane.capacity - len(rows) < 4:
            plane = self.device.queries = Plane(self.device, layout, 1, len(rows))
        plane.upload(rows)
        return plane.fold

    def _take_results(self, found: Tensor, piece: Piece) -> None:
        rows, width = self._result_shape(piece)
        out, shape = piece.out, piece.q.shape[:3]
        strides = shape[1] * rows * width, rows * width, width
        if isinstance(self.config, Weights):
            out = out[..., : piece.longest]
        out.copy_(found.as_strided(out.shape, (*strides, 1)))
        if piece.lse is not None:
            piece.lse.copy_(found.as_strided(shape, strides, width - 4))
