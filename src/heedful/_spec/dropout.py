"""Which weights dropout keeps: a hash of the seed, the sequence, the head, the row and the key.

It is a function of those alone, so every back end and both passes agree, whatever their tiles.
`_backends.common.kernels.dropout` is the same function for kernels.
"""

import torch
from torch import Tensor

from heedful._spec.recomputed_seed import fresh_seed, may_be_recomputed, repeatable_seed

# The multipliers of Chris Wellons's lowbias32, as int32.
FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x846CA68B - 2**32
# The bits of a token that differ between one thread's scores in NVIDIA's tensor-core layouts.
FINE_BITS = 0b111001


def draw_seed(device: torch.device) -> Tensor:
    """On the device, so that CUDA graphs draw anew and checkpointing draws the same."""
    return repeatable_seed(device) if may_be_recomputed() else fresh_seed(device)


def threshold_of(probability: float) -> int:
    """A weight is kept if its hash, as an int32, is at least this."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def boost_of(probability: float) -> float:
    """What multiplies the weights that are kept."""
    return 0.0 if probability == 1 else 1 / (1 - probability)


def token_hashes(seed: Tensor, side: int, batch: int, heads: int, length: int) -> Tensor:
    """[batch, heads, length], of the rows (side 0) or the keys (side 1). They are odd.

    The fine bits have a factor of their own, which is a constant in a kernel's code.
    """
    items, by_head, tokens = (
        torch.arange(size, dtype=torch.int32, device=seed.device) for size in (batch, heads, length)
    )
    salts = _mix(_mix(seed[side] ^ items)[:, None] + by_head)
    coarse = _mix((salts[:, :, None] + (tokens & ~FINE_BITS)) * 2 + side)
    return (coarse | 1) * (_mix((tokens & FINE_BITS) * 2 + side + 2) | 1)


def keeps(row_hashes: Tensor, key_hashes: Tensor, probability: float) -> Tensor:
    # The high bits of such a product are a universal hash, and only those decide.
    return row_hashes[..., None] * key_hashes[..., None, :] >= threshold_of(probability)


def _mix(x: Tensor) -> Tensor:
    return _fold(_fold(_fold(x, 16) * FIRST_MULTIPLIER, 15) * SECOND_MULTIPLIER, 16)


def _fold(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & ((1 << 32 - bits) - 1))
