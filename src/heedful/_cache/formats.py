"""How a quantized cache stores a row, and the conversions in PyTorch operations.

Codes are packed into int16 words, the first in the lowest bits. A code stands for
`code * scale + shift`, rounded once to the scales' dtype. The two come either as pairs,
`[..., groups, 2]`, or as scales and int8 offsets, each `[..., groups]`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._spec.kv_source import Rows

KEY_GROUP = 16
LARGEST_FP8 = 448.0
FP8_TRIES = 8
FP8_SAMPLING = 4  # scales are tried on the largest of so many entries
TRIED_TOKENS = 256  # at a time
LEANING_STEPS = 6


class Format(NamedTuple):
    code: str  # "fp8" (e4m3), "int8", or "int4" (unsigned)
    group: int | None = None  # dims that share a scale; None divides the row among the scales
    offset_unit: float | None = None  # shift = offset * offset_unit * scale; None for pairs
    nan_codes: bool = False  # our own writers mark NaN in the scale instead
    fnuz: bool = False  # gfx942's fp8: each code is worth half as much, and only 0x80 is NaN
    is_static: bool = (
        False  # the caller's scales, `[..., 1]`, with no shifts; only codes are written
    )

    @property
    def per_word(self) -> int:
        return 4 if self.code == "int4" else 2


@dataclass(frozen=True)
class Range:
    """What keeps a format's scales and values within a dtype."""

    limit: float  # inputs saturate here, so that rounding cannot overflow
    margin: float  # times a scale, so that rounding it to the dtype never lowers it
    smallest: float  # added to a scale, so that it is never zero


FORMATS = {
    "fp8": Format("fp8"),
    "int8": Format("int8"),
    "int4": Format("int4"),
    # Keys have a few large channels, so they get most of the bytes that scales may take.
    "int4-keys": Format("int4", KEY_GROUP, 1 / 8),
    "fp8-with-nan": Format("fp8", nan_codes=True),
    "fp8-fnuz": Format("fp8", nan_codes=True, fnuz=True),
    "fp8-static": Format("fp8", nan_codes=True, is_static=True),
    "int8-zero-point": Format("int8", offset_unit=-1.0),
}


def parse_quant(quant: object) -> tuple[str | None, str | None]:
    """The formats of keys and values."""
    pair = tuple(quant) if isinstance(quant, (tuple, list)) else (quant, quant)
    if len(pair) != 2 or any(x not in (None, "fp8", "int8", "int4") for x in pair):
        raise ValueError(
            f"quant: expected 'fp8', 'int8', 'int4', None, or a (keys, values) pair of these, "
            f"found {quant!r}"
        )
    return "int4-keys" if pair[0] == "int4" else pair[0], pair[1]


def range_of(form: Format, dtype: torch.dtype) -> Range:
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return Range(
        largest * (0.85 if form.code == "int4" else 0.97),
        1 + torch.finfo(dtype).eps / 2,
        2.0**-24 if dtype == torch.float16 else 2.0**-120,
    )


def stored_dim(dim: int) -> int:
    return dim + -dim % KEY_GROUP


def allocate(
    shape: tuple[int, int, int],
    dim: int,
    name: str | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Rows:
    def zeros(*row: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros(*shape, *row, dtype=dtype, device=device)

    if name is None:
        return Rows(zeros(dim))
    form = FORMATS[name]
    words = zeros(stored_dim(dim) // form.per_word, dtype=torch.int16)
    if form.group is None:
        return Rows(words, zeros(1, 2))
    groups = stored_dim(dim) // form.group
    groups += -groups % 4  # GPUs copy four bytes or more at a time
    return Rows(words, zeros(groups), zeros(groups, dtype=torch.int8))


def pairs_of(rows: Rows, form: Format) -> tuple[Tensor, ...]:
    """Each group's scale and shift."""
    _, scales, offsets = rows
    assert scales is not None
    if form.is_static:
        return scales, torch.zeros_like(scales)
    if offsets is None or form.offset_unit is None:
        return scales.unbind(-1)
    return scales, offsets.to(scales.dtype) * form.offset_unit * scales


def dequantize(rows: Rows, name: str | None, dim: int, dtype: torch.dtype) -> Tensor:
    words, scales, _ = rows
    if name is None or scales is None:
        return words
    form = FORMATS[name]
    codes = _unpack(words, form).to(torch.promote_types(scales.dtype, torch.float32))
    scale, shift = pairs_of(rows, form)
    codes = torch.unflatten(codes, -1, (-1, form.group or codes.shape[-1] // scale.shape[-1]))
    scale, shift = (x[..., : codes.shape[-2], None].to(codes.dtype) for x in (scale, shift))
    codes.mul_(scale / 2).add_(shift / 2).mul_(2)  # the product alone may overflow
    return codes.flatten(-2)[..., :dim].to(scales.dtype).to(dtype)


def quantize(
    x: Tensor, name: str | None, dtype: torch.dtype | None = None, centre: Tensor | None = None
) -> Rows:
    """It mirrors `_backends/triton/kernels/quantize.py`. `centre` is what was taken from keys."""
    if name is None:
        return Rows(x)
    form, dtype = FORMATS[name], dtype or x.dtype
    bounds = range_of(form, dtype)

    def round_up(scale: Tensor) -> Tensor:
        return (scale * bounds.margin + bounds.smallest).to(dtype).float()

    x = pad(x.float(), (0, -x.shape[-1] % KEY_GROUP))
    x = x.unflatten(-1, (-1, form.group or x.shape[-1]))
    poison = (x * 0).sum(-1, keepdim=True)  # NaN if the group is not finite
    x = x.nan_to_num(0, 0, 0).clamp(-bounds.limit, bounds.limit)
    low, high = x.aminmax(dim=-1, keepdim=True)

    if form.code == "fp8":
        shift = torch.zeros_like(low)
        peak = high.maximum(-low)
        stretch = 2 ** (torch.arange(FP8_TRIES, device=x.device) / FP8_TRIES)
        tries = round_up(peak / LARGEST_FP8 * torch.where(peak < bounds.limit / 2, stretch, 1))
        if isinstance(x.shape[0], int):
            parts = x.split(TRIED_TOKENS), tries.split(TRIED_TOKENS)
            scale = torch.cat(list(map(_best_scale, *parts)))
        else:  # a traced length cannot be cut into a fixed number of parts
            scale = _best_scale(x, tries)
    elif form.code == "int8":
        shift = (low / 2 + high / 2).to(dtype).float()
        scale = round_up((high - shift).maximum(shift - low) / 127)
    elif form.offset_unit is None:
        shift, scale = low, round_up(high / 15 - low / 15)
    else:
        low, step = _fit_line(x, low, round_up(high / 15 - low / 15))
        scale = round_up(step.maximum(low.abs() / (127 * form.offset_unit)))
        offset = (low / scale / form.offset_unit).round()
        shift = (offset * form.offset_unit * scale).to(dtype).float()

    exact = _in_steps(x, shift, scale).flatten(-2)
    if centre is not None:
        exact = _lean(exact, scale.expand_as(x).flatten(-2), centre, form.code)
    words = _pack(exact, form.code)
    scale = (scale + poison).to(dtype)
    if form.offset_unit is None:
        return Rows(words, torch.cat([scale, shift.to(dtype)], -1))
    spare = (0, -x.shape[-2] % 4)
    return Rows(words, pad(scale[..., 0], spare), pad(offset[..., 0].to(torch.int8), spare))


def quantize_static(x: Tensor, scales: Tensor) -> Rows:
    """By a pool's own scales, which vary only by head. Values saturate, as in engines' writers."""
    return Rows(_pack(x.float() / scales[:1, :, :1], "fp8"))


def _in_steps(x: Tensor, start: Tensor, step: Tensor) -> Tensor:
    # Halved, since the difference itself may overflow.
    return (x / 2 - start / 2) * (2 / step)


def _best_scale(x: Tensor, tries: Tensor) -> Tensor:
    """A row's few large entries make most of its fp8 error, and some scale lands them on codes."""
    x = x.abs().unflatten(-1, (-1, FP8_SAMPLING)).amax(-1)
    exact = x[..., None, :] * (1 / tries)[..., None]
    errors = (_to_three_bits(exact) - exact).square().sum(-1) * (tries / tries[..., :1]).square()
    return tries.gather(-1, errors.argmin(-1, keepdim=True))


def _fit_line(x: Tensor, low: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The start and step that fit best, by least squares, the codes that `low` and `step` give."""
    exact = _in_steps(x, low, step)
    codes = exact.round()
    centre = codes.mean(-1, keepdim=True)
    spread, error = codes - centre, exact - codes
    tilt = (spread * error).sum(-1, keepdim=True) / (spread.square().sum(-1, keepdim=True) + 1)
    return low + (error.mean(-1, keepdim=True) - tilt * centre) * step, step + tilt * step


def _lean(exact: Tensor, scale: Tensor, centre: Tensor, code: str) -> Tensor:
    """Round the nearest ties the other way, until the errors in the centre's large channels cancel.

    Queries are large in those channels too, so errors that lean one way there move every score.
    """
    centre = pad(centre, (0, exact.shape[-1] - centre.shape[-1]))
    weight = _normalised(_normalised(centre) ** 3 * scale)
    nudge = _normalised(weight * exact.abs()) * exact.abs() / 8 if code == "fp8" else weight
    lean = best = torch.zeros_like(exact[..., :1])
    least = torch.full_like(lean, torch.inf)
    for turn in range(LEANING_STEPS):
        error = ((_nearest(exact + lean * nudge, code) - exact) * weight).sum(-1, keepdim=True)
        best, least = torch.where(error.abs() < least, lean, best), least.minimum(error.abs())
        lean = lean - error.sign() * 2.0 ** -(turn + 1)
    return exact + best * nudge


def _normalised(x: Tensor) -> Tensor:
    return x / (x.abs().amax(-1, keepdim=True) + 2.0**-120)


def _nearest(exact: Tensor, code: str) -> Tensor:
    if code == "fp8":
        return _to_three_bits(exact.clamp(-LARGEST_FP8, LARGEST_FP8))
    return exact.round().clamp(*((-127, 127) if code == "int8" else (0, 15)))


def _to_three_bits(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 2**19 & -(2**20)).view(torch.float32)


def _pack(exact: Tensor, code: str) -> Tensor:
    if code == "fp8":
        packed = exact.clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
    elif code == "int8":
        packed = exact.round().clamp(-127, 127).to(torch.int8)
    else:
        nibbles = exact.round().clamp(0, 15).to(torch.uint8)
        packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return packed.contiguous().view(torch.int16)


def _unpack(words: Tensor, form: Format) -> Tensor:
    if form.code == "int4":
        pairs = words.view(torch.uint8).to(torch.int16)
        return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
    if form.nan_codes:
        return words.view(torch.float8_e4m3fnuz if form.fnuz else torch.float8_e4m3fn)
    codes = words.view(torch.int8)
    if form.code == "int8":
        return codes
    # e4m3 is float16 with a shorter exponent. PyTorch's own conversion is slow on the CPU.
    return (codes.to(torch.int16) << 7 & ~0x4000).view(torch.float16) * 256
