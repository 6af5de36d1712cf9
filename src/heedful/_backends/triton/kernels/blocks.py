"""The two products of the portable split-K kernel, over one block of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.dequantize import join_parts, split_parts
from heedful._backends.common.kernels.partials import Sums
from heedful._backends.common.kernels.softmax import softmax_advance, softmax_start, softmax_weights
from heedful._backends.common.kernels.stored import Place
from heedful._backends.common.kernels.tile_scores import locate_rows
from heedful._backends.triton.kernels.loading import load_rows, load_values
from heedful._runtime.records import record

# Sums of float32 products over more dims than this lose bits that results show.
FLOAT32_SLICE = tl.constexpr(32)


@record
class Queries(NamedTuple):
    whole: tl.tensor  # or in a latent call the front
    parts: tl.tuple  # the same, as the keys are cut
    tail: tl.tensor  # the front again, if there is none


@record
class Running(NamedTuple):
    """The sums over the blocks so far."""

    accumulators: tl.tuple  # in parts, as the values are
    state: tl.tuple
    row_sum: tl.tensor


@triton.jit
def load_queries(queries, strides, tile, rows, CONFIG: tl.constexpr):
    Q: tl.constexpr = CONFIG.q
    KEYS: tl.constexpr = CONFIG.keys
    TAIL: tl.constexpr = CONFIG.q_tail
    sequence = tile.sequence
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    place = Place(sequence.batch, heads, sequence.q_start, tokens, tokens < sequence.q_len)
    whole = load_rows(queries, strides, place, Q)
    tail = whole
    if TAIL is not None:
        offset = Q.width if strides.dim is None else Q.width * strides.dim
        tail = load_rows(queries + offset, strides, place, TAIL)
    return Queries(whole, split_parts(whole, KEYS.per_word), tail)


@triton.jit
def start_sums(rows, CONFIG: tl.constexpr):
    M: tl.constexpr = CONFIG.block_m
    WIDTH: tl.constexpr = CONFIG.out.block
    VALUES: tl.constexpr = CONFIG.keys if CONFIG.latent else CONFIG.values
    accumulators = split_parts(tl.zeros([M, WIDTH], tl.float32), VALUES.per_word)
    return Running(accumulators, softmax_start(rows), tl.zeros([M], tl.float32))


@triton.jit
def finish_sums(sums):
    return Sums(join_parts(sums.accumulators), sums.state.row_max, sums.row_sum)


@triton.jit
def multiply_whole(q, keys, source, place, CONFIG: tl.constexpr):
    """With the tails, if the keys are latent."""
    products = multiply(q.parts, keys)
    if CONFIG.q_tail is not None:
        TAIL: tl.constexpr = CONFIG.values
        tails = load_values(source, place, TAIL)
        products += multiply(split_parts(q.tail, TAIL.per_word), tails)
    return products


@triton.jit
def add_block(
    sums, scores, scoring, source, place, keys, DTYPE: tl.constexpr, CONFIG: tl.constexpr
):
    """Latent `keys` are the values too."""
    exponent, decay, state = softmax_advance(scores, sums.state, scoring.softmax_scale, False)
    weights = softmax_weights(scores, exponent, False)
    row_sum = sums.row_sum * decay + tl.sum(weights, 1)
    VALUES: tl.constexpr = CONFIG.values
    v = keys if CONFIG.latent else load_values(source, place, VALUES)
    accumulators = _accumulate(sums.accumulators, decay, weights.to(DTYPE), v, CONFIG.sums_by_block)
    return Running(accumulators, state, row_sum)


@triton.jit
def multiply(queries, keys):
    M: tl.constexpr = queries[0].shape[0]
    N: tl.constexpr = keys[0].shape[0]
    SLICES: tl.constexpr = queries[0].shape[1] // FLOAT32_SLICE
    products = tl.zeros([M, N], tl.float32)
    for part in tl.static_range(len(keys)):
        q, k = queries[part], keys[part].to(queries[part].dtype)
        if q.dtype == tl.float32 and SLICES > 1:
            q = q.reshape(M, SLICES, FLOAT32_SLICE).permute(1, 0, 2)
            k = k.reshape(N, SLICES, FLOAT32_SLICE).permute(1, 2, 0)
            products += tl.sum(tl.dot(q, k, input_precision="ieee"), 0)
        else:
            products = tl.dot(q, k.T, products, input_precision="ieee")
    return products


@triton.jit
def _accumulate(accumulators, decay, weights, values, BY_BLOCK: tl.constexpr):
    decays = tl.broadcast(decay[:, None], accumulators[0])[0]
    results = ()
    for part in tl.static_range(len(values)):
        v = values[part].to(weights.dtype)
        if v.dtype == tl.float32 or BY_BLOCK:
            # One chain of sums over all keys would lose bits that float32 results show.
            share = tl.dot(weights, v, input_precision="ieee")
            results += (tl.fma(accumulators[part], decays, share),)
        else:
            results += (tl.dot(weights, v, accumulators[part] * decays),)
    return results
