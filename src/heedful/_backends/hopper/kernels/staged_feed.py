"""The cached kernel's loader for what TMA cannot bring: quantized rows, and very small pages.

Four warps take the keys and two the values. They copy a few rows at a time into buffers of their
own, well ahead, and then expand those into the block that the warpgroups will read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import join_parts, split_parts
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.hopper.kernels.page_feed import NOTICE, STRIP, Stored
from heedful._backends.hopper.kernels.ring import reinterpret
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, block_at
from heedful._backends.hopper.kernels.staging import (
    copy_side,
    expand_block,
    find_side,
    read_block,
    read_first_scales,
    take_rows,
    take_stage,
)
from heedful._backends.hopper.kernels.versions import barrier

AT_ONCE = gl.constexpr(1024)  # entries that a warp expands together


@gluon.jit
def stage_blocks(mailbox, ring, buffers, source, mask, KEYS: gl.constexpr, CONFIG: gl.constexpr):
    FORM: gl.constexpr = CONFIG.keys if KEYS else CONFIG.values
    STAGES: gl.constexpr = buffers[0].shape[0]
    RUNS: gl.constexpr = CONFIG.block_n // buffers[0].shape[1]
    done = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        stored, runs = Stored(*mailbox.extras(3)), work.walk.steps * RUNS
        mailbox.release(runs <= 0 if KEYS else True)
        if runs > 0:
            for ahead in range(STAGES):
                places = _find_run(ahead, source, mask, work, stored, buffers, FORM, CONFIG)
                _start_copies(source, buffers, places, ahead, ahead < runs, KEYS, FORM)
            head = stored.item * CONFIG.kv_heads + work.head
            centre = None
            if KEYS and source.centres is not None:
                centre = _load_centres(source, head, EXACT_KEYS, 1, CONFIG)
            stage = 0
            for run in range(runs):
                if KEYS:
                    mailbox.release(run == gl.maximum(runs - NOTICE * RUNS, 0))
                places = _find_run(run + STAGES, source, mask, work, stored, buffers, FORM, CONFIG)
                slot = ring.slot(item + run // RUNS)
                if run % RUNS == 0:
                    ring.claim(item + run // RUNS)
                first_slot = work.sequence.k_start + _first_key(run, mask, work, buffers, CONFIG)
                async_copy.wait_group(STAGES - 1)
                staged = take_stage(buffers, stage)
                _expand_run(staged, ring, slot, run % RUNS, centre, first_slot, FORM)
                if centre is not None:
                    if first_slot < EXACT_KEYS:
                        _add_exact_keys(staged, ring, slot, source, head, first_slot, FORM, CONFIG)
                if run % RUNS == RUNS - 1:
                    fence_async_shared()
                    barrier()  # one thread publishes what all have stored
                    ring.publish(slot)
                _start_copies(source, buffers, places, stage, run + STAGES < runs, KEYS, FORM)
                stage = gl.where(stage == STAGES - 1, 0, stage + 1)
            async_copy.wait_group(0)
            item += work.walk.steps
        done += 1
        work = mailbox.read(done)


@gluon.constexpr_function
def _row_layout(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _first_key(run, mask, work, buffers, CONFIG: gl.constexpr):
    RUN: gl.constexpr = buffers[0].shape[1]
    RUNS: gl.constexpr = CONFIG.block_n // RUN
    return block_at(run // RUNS, work, mask, CONFIG.block_n).start + run % RUNS * RUN


@gluon.jit
def _find_run(run, source, mask, work, stored, buffers, FORM: gl.constexpr, CONFIG: gl.constexpr):
    key = _first_key(run, mask, work, buffers, CONFIG)
    tile = Tile(work.sequence, stored.item, work.head, work.first_row)
    live = stored.low - key, stored.high - key
    first = work.sequence.k_start + key
    return find_side(source, tile, first, live, FORM, buffers[0].shape[1], CONFIG.page)


@gluon.jit
def _start_copies(source, buffers, places, stage, wanted, KEYS: gl.constexpr, FORM: gl.constexpr):
    if wanted:
        if KEYS:
            k = source.k, source.k_scales, source.k_offsets
            copy_side(k, source.k_strides, buffers, places, stage, FORM)
        else:
            v = source.v, source.v_scales, source.v_offsets
            copy_side(v, source.v_strides, buffers, places, stage, FORM)
    async_copy.commit_group()


@gluon.jit
def _expand_run(staged, ring, slot, run, centre, first_slot, FORM: gl.constexpr):
    """Keys get their centre back, unless they are among those that have an entry of their own."""
    RUN: gl.constexpr = staged[0].shape[0]
    WORDS: gl.constexpr = gl.BlockedLayout(
        [1, 8 // FORM.per_word], [4, 8], [gl.num_warps(), 1], [1, 0]
    )
    SOME: gl.constexpr = min(AT_ONCE * gl.num_warps() // ring.buffers.shape[2], RUN)
    for first in gl.static_range(0, RUN, SOME):
        some = take_rows(staged, first, SOME)
        rows = join_parts(expand_block(read_block(some, WORDS), FORM, ring.buffers.dtype))
        rows = gl.convert_layout(rows, _row_layout(gl.num_warps()), assert_trivial=True)
        if centre is not None:
            is_centred = read_first_scales(some, _row_layout(gl.num_warps())) < 0
            if first < EXACT_KEYS:
                keys = first + gl.arange(0, SOME, gl.SliceLayout(1, _row_layout(gl.num_warps())))
                is_centred &= first_slot + keys >= EXACT_KEYS
            rows = _add_where(rows, centre, is_centred)
        _store_rows(ring, slot, run, RUN, first, rows)


@gluon.jit
def _add_exact_keys(
    staged, ring, slot, source, head, first_slot, FORM: gl.constexpr, CONFIG: gl.constexpr
):
    """They lie in a block's first run."""
    RUN: gl.constexpr = staged[0].shape[0]
    SOME: gl.constexpr = 4 * gl.num_warps()
    for first in gl.static_range(0, EXACT_KEYS, SOME):
        is_exact = (
            read_first_scales(take_rows(staged, first, SOME), _row_layout(gl.num_warps())) < 0
        )
        is_exact &= first_slot + first + gl.arange(0, SOME, is_exact.type.layout) < EXACT_KEYS
        rows = ring.buffers.index(slot).slice(first, SOME).load(_row_layout(gl.num_warps()))
        entries = _load_centres(source, head, first_slot + first, SOME, CONFIG)
        _store_rows(ring, slot, 0, RUN, first, _add_where(rows, entries, is_exact))


@gluon.jit
def _add_where(rows, entries, is_wanted):
    """LLVM would take the pairs apart to select among them."""
    KIND: gl.constexpr = "bf16x2" if gl.bfloat16 == rows.dtype else "f16x2"
    CODE: gl.constexpr = (
        "{.reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, $1; @p add." + KIND + " $0, $1, $2;}"
    )
    operands = [rows, entries, is_wanted.to(gl.int32)[:, None]]
    return gl.inline_asm_elementwise(CODE, "=&r,r,r,r,r", operands, rows.dtype, True, 2)


@gluon.jit
def _load_centres(source, head, first_slot, COUNT: gl.constexpr, CONFIG: gl.constexpr):
    Q: gl.constexpr = CONFIG.q
    slots = first_slot + gl.arange(0, COUNT, gl.SliceLayout(1, _row_layout(gl.num_warps())))
    dims = gl.arange(0, Q.block, gl.SliceLayout(0, _row_layout(gl.num_warps())))
    return load_entries(source, head, slots, None, dims, Q.width)


@gluon.jit
def _store_rows(ring, slot, run, RUN: gl.constexpr, FIRST: gl.constexpr, rows):
    SOME: gl.constexpr = rows.shape[0]
    RUNS: gl.constexpr = ring.buffers.shape[1] // RUN
    STRIPS: gl.constexpr = rows.shape[1] // STRIP
    SHAPE: gl.constexpr = [ring.buffers.shape[0] * STRIPS * RUNS, RUN, STRIP]
    pieces = reinterpret(ring.buffers, ring.buffers.dtype, SHAPE, ring.buffers.layout)
    interleaved = (
        rows.reshape([SOME, STRIPS, STRIP]).permute(0, 2, 1).reshape([SOME, STRIP * STRIPS])
    )
    strips = split_parts(interleaved, STRIPS)
    for strip in gl.static_range(STRIPS):
        piece = pieces.index((slot * STRIPS + strip) * RUNS + run)
        piece.slice(FIRST, SOME).store(strips[strip])
