"""`triton.kernels.by_blocks` on Hopper, where two programs of one warpgroup share a processor.

Its time goes into L2: each row's Q and dO are read, and its dQ is added to, once for each block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.visibility import (
    Block,
    Mask,
    hide_invisible,
    visible_keys,
)
from heedful._backends.hopper.kernels.latent_feed import COPY, copy_rows
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.warpgroup import ROWS, opaque, product_layout
from heedful._backends.triton.kernels.by_blocks import (
    find_bin,
    flat_rows,
    heads_of,
    load_row_terms,
    load_tokens,
)

TILED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def hopper_by_blocks(
    q, k, v, d_out, terms, d_q, d_k, d_v, choices, starts, packing, masks, scalars,
    CONFIG: gl.constexpr,
):  # fmt: skip
    own = find_bin(choices, starts, packing, scalars, CONFIG)
    if own.rows > 0:
        mask, strides = Mask(*masks, *scalars.mask), scalars.strides
        d_keys, d_values = _walk(q, k, v, d_out, terms, d_q, own, mask, scalars, CONFIG)
        if d_k is not None:
            _add_to_keys(d_k, strides.d_k, own, d_keys * scalars.scale, CONFIG.dim)
        if d_v is not None:
            _add_to_keys(d_v, strides.d_v, own, d_values, CONFIG.v_dim)


@gluon.jit
def _walk(q, k, v, d_out, terms, d_q, own, mask, scalars, CONFIG: gl.constexpr):
    D: gl.constexpr = CONFIG.block_d
    V: gl.constexpr = CONFIG.block_v
    DTYPE: gl.constexpr = q.dtype.element_ty
    SCORES: gl.constexpr = product_layout(ROWS)
    strides, sequence = scalars.strides, own.sequence
    all_keys = gl.allocate_shared_memory(DTYPE, [1, ROWS, D], TILED)
    all_values = gl.allocate_shared_memory(DTYPE, [1, ROWS, V], TILED)
    stages = (
        gl.allocate_shared_memory(DTYPE, [2, ROWS, D], TILED),
        gl.allocate_shared_memory(DTYPE, [2, ROWS, V], TILED),
    )
    scratch = gl.allocate_shared_memory(DTYPE, [2, ROWS, ROWS], TILED)

    copied, rows = (
        gl.arange(0, ROWS, gl.SliceLayout(1, COPY)),
        gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)),
    )
    slots, live = sequence.k_start + own.key_start + copied, own.key_start + copied < own.key_stop
    copy_rows(
        all_keys.index(0), _rows_at(k, strides.k, own.item, own.kv_head, slots), live, CONFIG.dim
    )
    copy_rows(
        all_values.index(0),
        _rows_at(v, strides.v, own.item, own.kv_head, slots),
        live,
        CONFIG.v_dim,
    )
    _copy_step(q, d_out, strides, own, stages, 0, load_tokens(own, copied, CONFIG), CONFIG)
    tokens, ahead = load_tokens(own, rows, CONFIG), load_tokens(own, ROWS + copied, CONFIG)
    is_cut_below = visible_keys(sequence.q_len - 1, sequence, mask).start > own.key_start
    block = Block(own.key_start, is_cut_below, True, False)

    zeros = gl.zeros([ROWS, ROWS], gl.float32, SCORES)
    d_keys = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    d_values = gl.zeros([ROWS, V], gl.float32, product_layout(V))
    for count in range(gl.cdiv(own.rows, ROWS)):
        step, only = opaque(count), opaque(count * 0)
        keys, values = all_keys.index(only), all_values.index(only)
        weights_buffer, d_scores = scratch.index(only), scratch.index(only + 1)
        queries, d_outs = stages[0].index(step & 1), stages[1].index(step & 1)
        flat = flat_rows(own, heads_of(own, step * ROWS + rows, CONFIG), tokens, scalars, CONFIG)
        row_max, log_sum, delta = load_row_terms(terms, flat, tokens >= 0, scalars)
        following = load_tokens(own, (step + 1) * ROWS + rows, CONFIG)
        async_copy.wait_group(0)
        barrier()
        qk = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        ov = warpgroup_mma(d_outs, values.permute((1, 0)), zeros, use_acc=False, is_async=True)
        _copy_step(q, d_out, strides, own, stages, step + 1, ahead, CONFIG)
        ahead = load_tokens(own, (step + 2) * ROWS + copied, CONFIG)

        scores = warpgroup_mma_wait(1, deps=[qk]) - row_max[:, None]
        columns = gl.arange(0, ROWS, gl.SliceLayout(0, SCORES))
        intervals = visible_keys(tokens - sequence.q_start, sequence, mask)
        scores = hide_invisible(scores, block, columns, intervals)
        weights = gl.exp2(scores * (scalars.scale * LOG2_E) - log_sum[:, None])
        weights_buffer.store(weights.to(DTYPE))
        d_weights = warpgroup_mma_wait(0, deps=[ov])
        d_scores.store((weights * (d_weights - delta[:, None])).to(DTYPE))
        fence_async_shared()
        barrier()

        if d_q is not None:
            share = gl.zeros([ROWS, D], gl.float32, product_layout(D))
            share = warpgroup_mma(d_scores, keys, share, use_acc=False, is_async=True)
        dk = warpgroup_mma(d_scores.permute((1, 0)), queries, d_keys, is_async=True)
        dv = warpgroup_mma(weights_buffer.permute((1, 0)), d_outs, d_values, is_async=True)
        if d_q is not None:
            _add_to_rows(d_q, flat, tokens >= 0, warpgroup_mma_wait(2, deps=[share]))
        d_keys, d_values = warpgroup_mma_wait(0, deps=[dk, dv])
        tokens = following
    async_copy.wait_group(0)
    return d_keys, d_values


@gluon.jit
def _rows_at(tensor, strides, item, head, tokens):
    """A column of pointers. Strides count in vectors."""
    start = item.to(gl.int64) * strides.batch + head.to(gl.int64) * strides.head
    return tensor + ((start + tokens.to(gl.int64) * strides.token) * 8)[:, None]


@gluon.jit
def _copy_step(q, d_out, strides, own, stages, step, tokens, CONFIG: gl.constexpr):
    heads = heads_of(own, step * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPY)), CONFIG)
    queries = _rows_at(q, strides.q, own.item, heads, tokens)
    copy_rows(stages[0].index(step & 1), queries, tokens >= 0, CONFIG.dim)
    d_outs = _rows_at(d_out, strides.d_out, own.item, heads, tokens)
    copy_rows(stages[1].index(step & 1), d_outs, tokens >= 0, CONFIG.v_dim)
    async_copy.commit_group()


@gluon.jit
def _add_to_rows(sums, flat, is_real, share):
    """In the order that gives each thread four adjacent entries. The host undoes that."""
    WIDTH: gl.constexpr = share.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(WIDTH), 4)
    share = share.reshape([ROWS, WIDTH // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4)
    share = gl.convert_layout(share.reshape([ROWS, WIDTH]), LAYOUT)
    flat = gl.convert_layout(flat, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    is_real = gl.convert_layout(is_real, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    targets = sums + flat[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.atomic_add(targets, share, is_real[:, None], sem="relaxed")


@gluon.jit
def _add_to_keys(sums, strides, own, share, DIM: gl.constexpr):
    LAYOUT: gl.constexpr = share.type.layout
    slots = own.key_start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    dims = gl.arange(0, share.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    rows = _rows_at(sums, strides, own.item, own.kv_head, own.sequence.k_start + slots)
    gl.atomic_add(rows + dims, share, (slots < own.key_stop)[:, None] & (dims < DIM), sem="relaxed")
