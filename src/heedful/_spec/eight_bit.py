"""The rounding behind `precision="int8"` and `"fp8"`, in PyTorch operations. Kernels mirror it.

1. A sample of each head's keys gives it a `Frame`. It is made of order statistics, so a few wild
   tokens do not move it.
2. Keys lose the frame's centre, which changes all of a row's scores by the same amount. Channels
   that vary much more or less than the others are balanced against the queries' channels.
3. Queries and keys are rotated alike, which spreads an outlier over the channels, and are rounded
   to int8. Each query has a scale. A block of keys shares one, so a kernel does no work for it,
   unless one of them is hidden, not finite or of another size. So none of those touches the others.
4. For "fp8", values are rounded to e4m3. A block of them shares a scale, so a kernel does no work
   for it. If they differ too much in size, each has its own, which goes into its weights.
5. Weights are rounded to e4m3 with a scale for each row and block of keys, so that many small
   weights survive beside a large one. Their sum, and so `lse`, is taken before that.

Tensors are `[batch, heads, tokens, dim]`, in float32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._spec.problem import Problem, needs_gradients

SAMPLES = 64
FEWEST_TO_BALANCE = 16  # samples
MOST_SHIFT = 4  # balancing multiplies a channel by at most 2 to this power
SPREAD_BITS = 12  # the leading bits of a float32 that a spread keeps: three of the mantissa
HIDING_BIAS = -1000.0  # padding is often masked with a finite number; it stays out of the sample
NARROWEST, WIDEST_ROTATION = 32, 128
# This moves from the queries' scales to the keys', so that codes' products times those stay finite.
KEY_UNIT = 2.0**-16
TINY = 2.0**-100
LARGEST_INT8, LARGEST_E4M3 = 127.0, 448.0
# A value's scale puts its largest code at 2 ** 7 or above. A shared one leaves that at least 2.
TOP_EXPONENT, LEAST_SHARED = 7, 2.0
# Keys share a scale if the largest is at most so many times their mean, and their least.
MOST_OVER_MEAN, MOST_OVER_LEAST = 2.5, 8.0
LEAST_PEAK = 2.0**-118  # 448 over this is finite
BLOCK = 128  # the keys whose values or weights share a scale: those of one step of a kernel


class Frame(NamedTuple):
    """Of each KV head."""

    centre: Tensor  # [batch, heads, 1, dim]
    factors: Tensor  # the same: powers of two, which multiply queries and divide keys


class Rounded(NamedTuple):
    """Codes are held as float32, which multiplies them exactly."""

    codes: Tensor
    scales: Tensor  # [batch, heads, tokens, 1]


def why_not(problem: Problem) -> str | None:
    """What no back end serves with 8-bit products."""
    what = f"precision={problem.variant.precision!r}"
    if needs_gradients(problem.tensors):
        return f"has no gradients with {what}, so it needs torch.no_grad()"
    if problem.variant.dropout > 0:
        return f"takes no dropout with {what}"
    if problem.is_step:  # first, since a step has counts that its caller never gave
        return f"takes no packed step (varlen_cached_attention) with {what}"
    if problem.store.counts is not None:
        return f"takes no counts with {what}"
    for name in problem.rare_options:
        if name != "precision":
            return f"takes no {name} with {what}"
    if problem.dtype == torch.float64:
        return f"takes no float64 with {what}"
    return None


def width_of(dim: int) -> int:
    """Of the codes of queries and keys."""
    return max(NARROWEST, 1 << (dim - 1).bit_length())


def pick_sample(seen: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced keys among those `seen`, `[batch, heads, keys]`, and which picks are real."""
    so_far = seen.cumsum(2)
    count, slots = so_far[:, :, -1:], torch.arange(SAMPLES, device=seen.device)
    ranks = (2 * slots + 1) * count // (2 * count.clamp(1, SAMPLES))
    picks = torch.searchsorted(so_far, ranks, right=True).clamp(max=seen.shape[2] - 1)
    return picks, slots < count


def frame_of(keys: Tensor, real: Tensor) -> Frame:
    """From a sample. A channel's spread is the upper quartile of its distances from the median."""
    real = real[..., None] & keys.isfinite()
    count = real.sum(2, keepdim=True)
    median = _ranked(keys, real, (count - 1) // 2)
    spreads = _ranked((keys - median).abs(), real, count * 3 // 4)
    # A float's leading bits serve as its logarithm, on which all devices agree.
    logs = spreads.view(torch.int32) >> 32 - SPREAD_BITS
    usual = logs.sort(3).values[..., (keys.shape[3] - 1) // 2, None]
    shifts = (logs - usual).div(1 << SPREAD_BITS - 9, rounding_mode="trunc")
    shifts = shifts.clamp(-MOST_SHIFT, MOST_SHIFT) * (count >= FEWEST_TO_BALANCE)
    # A median within the sample's noise would only harm keys that are smaller than the rest.
    stands_out = median.abs() * 2 > (logs << 32 - SPREAD_BITS).view(torch.float32)
    return Frame(median.where(stands_out, 0), _power_of_two(shifts))


def round_keys(k: Tensor, frame: Frame, seen: Tensor) -> Rounded:
    """`seen` is `[batch, heads, keys]`."""
    rotated, reach = _rotate((k - frame.centre) / frame.factors)
    counted = _in_blocks(reach[..., 0].where(seen & reach[..., 0].isfinite(), 0))
    least, largest = counted.aminmax(dim=-1, keepdim=True)
    shares = largest <= counted.mean(-1, keepdim=True) * MOST_OVER_MEAN
    shares &= largest < least * MOST_OVER_LEAST
    reach = largest.where(shares, _in_blocks(reach[..., 0])).flatten(-2)[..., : k.shape[2], None]
    codes, scales = to_int8(rotated, reach)
    return Rounded(codes, scales * KEY_UNIT)


def round_queries(q: Tensor, frame: Frame) -> tuple[Rounded, Tensor]:
    """Also each row's product with the centre, which its scores lack."""
    centre, factors = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in frame)
    codes, scales = to_int8(*_rotate(q * factors))
    rotation = min(codes.shape[3], WIDEST_ROTATION)
    scales = scales / (rotation * KEY_UNIT)
    return Rounded(codes, scales), (q * centre).sum(3, keepdim=True)


def round_values(v: Tensor) -> Rounded:
    """An entry that is not finite becomes NaN, and leaves the others alone."""
    finite, keys = v.isfinite(), v.shape[2]
    largest = _in_blocks(v.abs().where(finite, 0).amax(3))
    shared = _value_scale(largest.amax(-1, keepdim=True))
    shares = ((largest >= shared * LEAST_SHARED) | (largest == 0)).all(-1, keepdim=True)
    scales = shared.where(shares, _value_scale(largest)).flatten(-2)[..., :keys, None]
    return Rounded(to_e4m3(v / scales).where(finite, math.nan), scales)


def round_weights(weights: Tensor) -> Tensor:
    """Of `[..., keys]` from the start of a block on, which hold their values' scales."""
    keys, blocks = weights.shape[-1], _in_blocks(weights)
    peaks = blocks.amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    rounded: Tensor = to_e4m3(blocks * (LARGEST_E4M3 / peaks)) * (peaks / LARGEST_E4M3)
    return torch.flatten(rounded, -2)[..., :keys]


def _in_blocks(x: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % BLOCK))
    return torch.unflatten(padded, -1, (-1, BLOCK))


def _rotate(x: Tensor) -> tuple[Tensor, Tensor]:
    """Also each token's largest entry after that."""
    width = width_of(x.shape[3])
    size = min(width, WIDEST_ROTATION)
    padded = torch.nn.functional.pad(x, (0, width - x.shape[3]))
    rotated = (torch.unflatten(padded, 3, (-1, size)) @ _rotation(size, x.device)).flatten(3)
    return rotated, rotated.abs().amax(3, keepdim=True).clamp(min=TINY)


def to_int8(rotated: Tensor, reach: Tensor) -> Rounded:
    """A token that is not finite gets a scale of NaN."""
    finite = reach.isfinite()
    codes = (rotated * (LARGEST_INT8 / reach)).round().where(finite, 0)
    return Rounded(codes, (reach / LARGEST_INT8).where(finite, math.nan))


def _rotation(size: int, device: torch.device) -> Tensor:
    """Hadamard's matrix. Its rows have Rudin and Shapiro's signs, or equal entries would add up."""
    index = torch.arange(size, device=device)
    bits = index[:, None] & (index ^ index[:, None] >> 1)
    for shift in (4, 2, 1):
        bits = bits ^ bits >> shift
    return (1 - 2 * (bits & 1)).float()


def _ranked(x: Tensor, real: Tensor, rank: Tensor) -> Tensor:
    """Among the real tokens of each channel, counting from 0. Zero if there are none."""
    places = rank.clamp(min=0).expand(-1, -1, 1, x.shape[3])
    return x.where(real, math.inf).sort(2).values.gather(2, places).where(real.any(2, True), 0)


def _value_scale(largest: Tensor) -> Tensor:
    exponents = (largest.view(torch.int32) >> 23) - 127
    return _power_of_two((exponents - TOP_EXPONENT).clamp(min=-126))


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents + 127 << 23).view(torch.float32)


def to_e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()
