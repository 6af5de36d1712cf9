"""Latent attention on Hopper, over all keys or chosen ones: a persistent split-K kernel.

The sums of 64 rows fill half of a processor's registers, so one warpgroup cannot hold them beside
the scores. Four warpgroups therefore each have a role: one copies keys, one turns them into
weights, and two each sum half of the values. A tile of more than 64 rows goes to a team of
programs, which run side by side so that only one of them reads its keys from memory.

A product's height is at least 64 but its width is free, so in a tile of up to 32 rows both products
are transposed. Keys are then their left operand, which may come from registers, so quantized keys
always take such short tiles. A fifth warpgroup multiplies those with the queries.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.kv_source import KVSource, count_queries, find_item, live_keys
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.splits import (
    GRAIN,
    Share,
    count_row_tiles,
    deal,
    deal_step,
    tile_cost,
)
from heedful._backends.common.kernels.tile_scores import KeyRange, Tile, share_of_keys
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.hopper.kernels.latent_codes import multiply_tile, sum_codes
from heedful._backends.hopper.kernels.latent_feed import Counts, load_tile, make_feed
from heedful._backends.hopper.kernels.latent_merge import Merge, list_merge
from heedful._backends.hopper.kernels.latent_sums import sum_values
from heedful._backends.hopper.kernels.latent_weights import weigh_tile
from heedful._backends.hopper.kernels.warpgroup import ROWS
from heedful._runtime.records import record

LOADS = gl.constexpr(0)
MULTIPLIES = gl.constexpr(1)
WEIGHS = gl.constexpr(2)


@record
class Call(NamedTuple):
    q: Any
    q_strides: Any
    q_len: Any  # with the padding
    source: Any
    mask: Any
    scoring: Any
    out: Any
    out_strides: Any
    lse: Any
    partials: Any
    merges: Any
    reach: Any


@record
class Work(NamedTuple):
    """A program's part of a tile."""

    tile: Any
    first_row: Any  # within the tile
    keys: Any  # with `indices`, places among those
    splits: Any  # of the tile
    slot: Any  # of this one
    is_last: Any  # of the program


@gluon.jit
def hopper_latent(
    q, k, v, store, masks, scores, out, lse, partials, scalars, merges, CONFIG: gl.constexpr
):
    TEAM: gl.constexpr = CONFIG.team
    source = KVSource(k, v, *store, *scalars.source)
    call = Call(
        q, scalars.q_strides, scalars.q_len, source, Mask(*masks, *scalars.mask),
        Scoring(*scores, *scalars.scoring), out, scalars.out_strides, lse, partials, merges,
        scalars.dealing.reach,
    )  # fmt: skip
    scan = gl.arange(0, CONFIG.scan, gl.BlockedLayout([1], [32], [4], [0]))
    wait_for_previous_kernel(CONFIG.overlaps)
    if CONFIG.packed:
        dealt = deal_step(source, scalars.batch, scalars.dealing, scan, CONFIG, TEAM)
    else:
        tiles = _count_row_tiles(call, 0, CONFIG) * CONFIG.kv_heads
        dealt = deal(source, scalars.batch, tiles, scalars.dealing, scan, TEAM)
    team, zero = gl.program_id(0) // TEAM, gl.to_tensor(0)
    if (merges.by_tile == 0) & (gl.program_id(0) % TEAM == 0):
        list_merge(partials, merges, team, Merge(zero, zero, zero, zero, zero))
    if team * dealt.quota < dealt.steps:
        feed = make_feed(q.dtype.element_ty, CONFIG)
        # The last list shares out the registers. The first partition gets what is left.
        if CONFIG.keys.code is None:
            gl.warp_specialize(
                [
                    (_walk, (feed, call, dealt, WEIGHS, CONFIG)),
                    (sum_values, (feed, 0, CONFIG)),
                    (sum_values, (feed, 1, CONFIG)),
                    (_walk, (feed, call, dealt, LOADS, CONFIG)),
                ],
                [4, 4, 4],
                [96, 96, 136] if CONFIG.height < ROWS else [160, 160, 48],
            )
        else:
            gl.warp_specialize(
                [
                    (_walk, (feed, call, dealt, WEIGHS, CONFIG)),
                    (sum_codes, (feed, source.centres, CONFIG)),
                    (_walk, (feed, call, dealt, MULTIPLIES, CONFIG)),
                    (_walk, (feed, call, dealt, LOADS, CONFIG)),
                ],
                [8, 4, 4],
                [104, 128, 72] if CONFIG.height == 16 else [128, 104, 56],
            )


@gluon.jit
def _walk(feed, call, dealt, ROLE: gl.constexpr, CONFIG: gl.constexpr):
    """Through the team's share of the tiles. Teams take the splits of an even batch in turn."""
    TEAM: gl.constexpr = CONFIG.team
    source, team, member = call.source, gl.program_id(0) // TEAM, gl.program_id(0) % TEAM
    counts = Counts(gl.to_tensor(0), gl.to_tensor(0))
    batch, begins, step = dealt.batch, dealt.begins, team * dealt.quota
    stop = gl.where(dealt.splits > 0, dealt.steps, gl.minimum(step + dealt.quota, dealt.steps))
    while step < stop:
        q_start = 0
        if CONFIG.packed:
            while count_row_tiles(source, batch, True, CONFIG) == 0:
                batch += 1
            q_start = gl.load(source.token_starts + batch).to(gl.int32)
        row_tiles = _count_row_tiles(call, batch, CONFIG)
        tiles = row_tiles * CONFIG.kv_heads
        if dealt.splits > 0:
            batch = step // (dealt.splits * tiles)
            begins = batch * dealt.splits * tiles
        k_start, k_len = live_keys(source, batch, True)
        count = count_queries(source.counts, batch, call.q_len)
        sequence = Sequence(batch, q_start, count, k_start, k_len)
        cost = gl.where(dealt.splits > 0, dealt.splits, tile_cost(k_len, call.reach))
        index = (step - begins) // cost
        tile_start = begins + index * cost
        # The last rows see the most keys, so they go first.
        first_row = (row_tiles - 1 - index % row_tiles) * CONFIG.block_m
        tile = Tile(sequence, find_item(source, batch), index // row_tiles, first_row)
        share = Share(step - tile_start, gl.minimum(stop - tile_start, cost), cost)
        first, splits = tile_start, cost
        if dealt.splits > 0:
            share = Share(share.start, share.start + 1, cost)
            slot = step
            step += gl.num_programs(0) // TEAM
        else:
            first = tile_start // dealt.quota
            splits = (tile_start + cost - 1) // dealt.quota - first + 1
            # A team may end one tile and start another, so ragged tiles take twice the slots.
            slot = first + team
            step = tile_start + cost
        work = Work(
            tile, member * CONFIG.height, _keys_of(tile, share, call.mask, CONFIG), splits, slot,
            step >= stop,
        )  # fmt: skip
        if ROLE == LOADS:
            counts = load_tile(feed, call, work, counts, CONFIG)
        elif ROLE == MULTIPLIES:
            counts = multiply_tile(feed, call, work, counts, CONFIG)
        else:
            is_listed = (splits > 1) | (call.merges.by_tile != 0)
            if is_listed & (share.start == 0) & (member == 0):
                entry = gl.where(call.merges.by_tile != 0, batch * tiles + index, team)
                merge = Merge(splits, slot, batch, tile.kv_head, first_row)
                list_merge(call.partials, call.merges, entry, merge)
            counts = weigh_tile(feed, call, work, counts, CONFIG)
        if index == tiles - 1:
            batch += 1
            begins = step


@gluon.jit
def _count_row_tiles(call, batch, CONFIG: gl.constexpr):
    if CONFIG.packed:
        return count_row_tiles(call.source, batch, True, CONFIG)
    elif CONFIG.many_tiles:
        return (call.q_len * CONFIG.group + CONFIG.block_m - 1) // CONFIG.block_m
    else:
        return 1


@gluon.jit
def _keys_of(tile, share, mask, CONFIG: gl.constexpr):
    if mask.indices is None:
        return share_of_keys(tile, share, mask, None, None, CONFIG)
    else:
        is_real = tile.first_row // CONFIG.group < tile.sequence.q_len
        count = gl.where(is_real, mask.chosen * CONFIG.index_block, 0)
        step_keys = gl.cdiv(gl.cdiv(count, GRAIN), share.cost) * GRAIN
        low, high = share.start * step_keys, gl.minimum(share.stop * step_keys, count)
        return KeyRange(low, high, low, high)
