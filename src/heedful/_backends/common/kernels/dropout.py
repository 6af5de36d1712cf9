"""Which weights dropout keeps. `_spec.dropout` is the same function in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record

FIRST_MULTIPLIER = tl.constexpr(0x7FEB352D)
SECOND_MULTIPLIER = tl.constexpr(0x846CA68B - 2**32)


@record
class Hashes(NamedTuple):
    held: tl.tensor  # one for each of the tile's tokens
    walked_salt: tl.tensor


@triton.jit
def start_dropout(scoring, batch, head, tokens, SIDE: tl.constexpr):
    """For a tile of queries (side 0) or of keys (1)."""
    held, salt = 0, 0
    if scoring.seed is not None:
        held = _mix((_salt(scoring.seed + SIDE, batch, head) + tokens) * 2 + SIDE)
        salt = _salt(scoring.seed + (1 - SIDE), batch, head) * 2 + (1 - SIDE)
    return Hashes(held, salt)


@triton.jit
def keeps(scoring, hashes, first_column, columns):
    kept = True
    if scoring.seed is not None:
        x = hashes.held[:, None] ^ _mix(hashes.walked_salt + (first_column + columns) * 2)[None, :]
        kept = _fold(x * FIRST_MULTIPLIER, 15) * SECOND_MULTIPLIER >= scoring.dropout_threshold
    return kept


@triton.jit
def drop(weights, kept, scoring):
    return weights if scoring.seed is None else tl.where(kept, weights, 0.0)


@triton.jit
def boost(x, scoring):
    """Make up for the weights that were dropped."""
    return x if scoring.seed is None else x * scoring.dropout_boost


@triton.jit
def _salt(seed, batch, head):
    return _mix(_mix(tl.load(seed) ^ batch) + head)


@triton.jit
def _mix(x):
    return _fold(_fold(_fold(x, 16) * FIRST_MULTIPLIER, 15) * SECOND_MULTIPLIER, 16)


@triton.jit
def _fold(x, BITS: tl.constexpr):
    return x ^ (x.to(tl.uint32) >> BITS).to(tl.int32)
