"""Which weights dropout keeps. `_spec.dropout` is the same function in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record

FIRST_MULTIPLIER = tl.constexpr(0x7FEB352D)
SECOND_MULTIPLIER = tl.constexpr(0x846CA68B - 2**32)
FINE_BITS = tl.constexpr(0b111001)
COARSE_BITS = tl.constexpr(~0b111001)


@record
class Hashes(NamedTuple):
    held: tl.tensor  # one for each of the tile's tokens
    walked_salt: tl.tensor
    walked_side: tl.tensor


@triton.jit
def start_dropout(scoring, batch, head, tokens, SIDE: tl.constexpr):
    """For a tile of queries (side 0) or of keys (1)."""
    held, salt, side = 0, 0, 1 - SIDE
    if scoring.seed is not None:
        held = _coarse_factor(_salt(scoring.seed + SIDE, batch, head), tokens & COARSE_BITS, SIDE)
        held *= _fine_factor(tokens, SIDE)
        salt = _salt(scoring.seed + (1 - SIDE), batch, head)
    return Hashes(held, salt, side)


@triton.jit
def keeps(scoring, hashes, first_column, columns):
    kept = True
    if scoring.seed is not None:
        shared, fine = hash_factors(hashes, first_column, columns)
        kept = shared * fine >= scoring.dropout_threshold
    return kept


@triton.jit
def hash_factors(hashes, first_column, columns):
    """A block starts at a multiple of its width. Each score then takes one multiplication."""
    if columns.shape[0] > FINE_BITS:
        coarse, fine = first_column + (columns & COARSE_BITS), columns
    else:
        coarse, fine = (first_column + columns) & COARSE_BITS, first_column + columns
    side = hashes.walked_side
    shared = hashes.held[:, None] * _coarse_factor(hashes.walked_salt, coarse, side)[None, :]
    return shared, _fine_factor(fine, side)[None, :]


@triton.jit
def drop(weights, kept, scoring):
    return weights if scoring.seed is None else tl.where(kept, weights, 0.0)


@triton.jit
def boost(x, scoring):
    """Make up for the weights that were dropped."""
    return x if scoring.seed is None else x * scoring.dropout_boost


@triton.jit
def _coarse_factor(salt, coarse_bits, side):
    return _mix((salt + coarse_bits) * 2 + side) | 1


@triton.jit
def _fine_factor(tokens, side):
    return _mix((tokens & FINE_BITS) * 2 + side + 2) | 1


@triton.jit
def _salt(seed, batch, head):
    return _mix(_mix(tl.load(seed) ^ batch) + head)


@triton.jit
def _mix(x):
    return _fold(_fold(_fold(x, 16) * FIRST_MULTIPLIER, 15) * SECOND_MULTIPLIER, 16)


@triton.jit
def _fold(x, BITS: tl.constexpr):
    return x ^ (x.to(tl.uint32) >> BITS).to(tl.int32)
