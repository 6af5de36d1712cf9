"""Which weights dropout keeps. `_spec.dropout` is the same function in PyTorch."""

import triton
import triton.language as tl

FIRST_MULTIPLIER = tl.constexpr(0x7FEB352D)
SECOND_MULTIPLIER = tl.constexpr(0x846CA68B - 2**32)


@triton.jit
def start_dropout(seed, batch, head, tokens, SIDE: tl.constexpr):
    """For a tile of queries (side 0) or of keys (1): their hashes, and the other side's salt."""
    hashes, salt = 0, 0
    if seed is not None:
        hashes = _mix((_salt(seed + SIDE, batch, head) + tokens) * 2 + SIDE)
        salt = _salt(seed + (1 - SIDE), batch, head) * 2 + (1 - SIDE)
    return hashes, salt


@triton.jit
def keeps(started, dropout, first_column, columns):
    hashes, salt = started
    threshold, _boost = dropout
    x = (hashes[:, None] ^ _mix(salt + (first_column + columns) * 2)[None, :]) * FIRST_MULTIPLIER
    return _fold(x, 15) * SECOND_MULTIPLIER >= threshold


@triton.jit
def _salt(seed, batch, head):
    return _mix(_mix(tl.load(seed) ^ batch) + head)


@triton.jit
def _mix(x):
    return _fold(_fold(_fold(x, 16) * FIRST_MULTIPLIER, 15) * SECOND_MULTIPLIER, 16)


@triton.jit
def _fold(x, BITS: tl.constexpr):
    return x ^ (x.to(tl.uint32) >> BITS).to(tl.int32)
