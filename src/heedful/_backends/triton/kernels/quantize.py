"""From rows to words of codes and their scales. It mirrors `quantize` in `_cache/formats.py`."""

import triton
import triton.language as tl

LARGEST_FP8 = tl.constexpr(448.0)
FP8_TRIES = tl.constexpr(8)
FP8_SAMPLING = tl.constexpr(4)
LEANING_STEPS = tl.constexpr(6)


@triton.jit
def quantize(rows, centring, DTYPE: tl.constexpr, SIDE: tl.constexpr):
    """Return the words, the scales or their pairs with shifts, and the offsets or else 0."""
    FORM: tl.constexpr = SIDE.form
    RANGE: tl.constexpr = SIDE.range
    ROWS: tl.constexpr = rows.shape[0]
    WIDTH: tl.constexpr = rows.shape[1]
    GROUPS: tl.constexpr = 1 if FORM.offset_unit is None else FORM.scales.block
    x = rows.to(tl.float32).reshape(ROWS, GROUPS, WIDTH // GROUPS)
    poison = tl.sum(x * 0, 2, keep_dims=True)  # NaN if the group is not finite
    if FORM.code == "fp8":
        scale = _best_scale(x, DTYPE, RANGE)
        shift = tl.zeros_like(scale)
    else:
        x = tl.clamp(x, -RANGE.limit, RANGE.limit)
        stored = (tl.arange(0, WIDTH // GROUPS) < FORM.data.width * FORM.per_word)[None, None, :]
        low = tl.min(tl.where(stored, x, RANGE.limit), 2, keep_dims=True)
        high = tl.max(tl.where(stored, x, -RANGE.limit), 2, keep_dims=True)
    if FORM.code == "int8":
        shift = (low * 0.5 + high * 0.5).to(DTYPE).to(tl.float32)
        scale = _round_up(tl.maximum(high - shift, shift - low) / 127, DTYPE, RANGE)
    elif FORM.code == "int4":
        shift = low
        scale = _round_up(high / 15 - low / 15, DTYPE, RANGE)
        if FORM.offset_unit is not None:
            low, step = _fit_line(x, low, scale)
            scale = _round_up(
                tl.maximum(step, tl.abs(low) / (127 * FORM.offset_unit)), DTYPE, RANGE
            )
            offset = _round(low / scale / FORM.offset_unit)
            shift = (offset * FORM.offset_unit * scale).to(DTYPE).to(tl.float32)

    if SIDE.converts_fp8:
        exact = (x * (1 / scale)).reshape(ROWS, WIDTH)
    else:
        exact = _in_steps(x, shift, scale).reshape(ROWS, WIDTH)
    if centring is not None:
        centre, is_centred = centring
        if tl.max(tl.abs(centre)) > 0:
            exact = _lean(exact, tl.broadcast(scale, x)[0].reshape(ROWS, WIDTH), centre, FORM)
        scale = tl.where(is_centred[:, :, None], -scale, scale)
        shift = tl.where(is_centred[:, :, None], -shift, shift)

    if SIDE.converts_fp8:
        low, high = exact.reshape(ROWS, WIDTH // 2, 2).split()
        words = tl.inline_asm_elementwise(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", "=h,f,f", [high, low], tl.int16, True, 1
        )
    else:
        words = _pack(exact, FORM)
    scale = (scale + poison).to(DTYPE).reshape(ROWS, GROUPS)
    if FORM.offset_unit is None:
        return words, tl.join(scale, shift.to(DTYPE).reshape(ROWS, 1)).reshape(ROWS, 2), 0
    else:
        return words, scale, offset.to(tl.int8).reshape(ROWS, GROUPS)


@triton.jit
def quantize_static(rows, scale, FORM: tl.constexpr):
    """The words, by a scale that is given. Without scales of their own, codes must carry NaN."""
    exact = tl.div_rn(rows.to(tl.float32), tl.broadcast(scale, rows)[0])
    low, high = (exact != exact).reshape(rows.shape[0], rows.shape[1] // 2, 2).split()
    nans = tl.where(low, 0x7F, 0) | tl.where(high, 0x7F00, 0)
    return _pack(tl.where(exact == exact, exact, 0.0), FORM) | nans.to(tl.int16)


@triton.jit
def _round(x):
    return tl.floor(x + 0.5)


@triton.jit
def _round_up(scale, DTYPE: tl.constexpr, RANGE: tl.constexpr):
    return (scale * RANGE.margin + RANGE.smallest).to(DTYPE).to(tl.float32)


@triton.jit
def _in_steps(x, start, step):
    # Halved, since the difference itself may overflow.
    return (x * 0.5 - start * 0.5) * (2 / step)


@triton.jit
def _best_scale(x, DTYPE: tl.constexpr, RANGE: tl.constexpr):
    x = tl.abs(x).reshape(x.shape[0], 1, x.shape[2] // FP8_SAMPLING, FP8_SAMPLING)
    x = tl.minimum(tl.max(x, 3), RANGE.limit)
    peak = tl.max(x, 2, keep_dims=True)
    least_scale = peak * (1 / LARGEST_FP8)
    best = _round_up(least_scale, DTYPE, RANGE)
    per_first = 1 / best
    least = tl.full(peak.shape, float("inf"), tl.float32)
    for turn in tl.static_range(FP8_TRIES):
        # Only the first scale is sure not to round the peak up, which could overflow.
        stretch = tl.where(peak < RANGE.limit / 2, 2.0 ** (turn / FP8_TRIES), 1.0)
        scale = _round_up(least_scale * stretch, DTYPE, RANGE)
        exact = x * (1 / scale)
        miss = _to_three_bits(exact) - exact
        growth = scale * per_first
        error = tl.sum(miss * miss, 2, keep_dims=True) * (growth * growth)
        best = tl.where(error < least, scale, best)
        least = tl.minimum(error, least)
    return best


@triton.jit
def _fit_line(x, low, step):
    exact = _in_steps(x, low, step)
    codes = _round(exact)
    centre = tl.sum(codes, 2, keep_dims=True) / x.shape[2]
    spread = codes - centre
    error = exact - codes
    tilt = tl.sum(spread * error, 2, keep_dims=True) / (
        tl.sum(spread * spread, 2, keep_dims=True) + 1
    )
    mean_error = tl.sum(error, 2, keep_dims=True) / x.shape[2]
    return low + (mean_error - tilt * centre) * step, step + tilt * step


@triton.jit
def _lean(exact, scale, centre, FORM: tl.constexpr):
    centre = _normalised(centre)
    weight = _normalised(centre * centre * centre * scale)
    nudge = weight
    if FORM.code == "fp8":
        nudge = _normalised(weight * tl.abs(exact)) * tl.abs(exact) * (1 / 8)
    lean = tl.zeros([exact.shape[0], 1], tl.float32)
    best, least, stride = lean, lean + float("inf"), 0.5
    for _ in range(LEANING_STEPS):
        error = tl.sum((_nearest(exact + lean * nudge, FORM) - exact) * weight, 1, keep_dims=True)
        best = tl.where(tl.abs(error) < least, lean, best)
        least = tl.minimum(tl.abs(error), least)
        lean -= tl.where(error > 0, stride, -stride)
        stride *= 0.5
    return exact + best * nudge


@triton.jit
def _normalised(x):
    return x * (1 / (tl.max(tl.abs(x), 1, keep_dims=True) + 2.0**-120))


@triton.jit
def _nearest(exact, FORM: tl.constexpr):
    if FORM.code == "fp8":
        return _to_three_bits(tl.clamp(exact, -LARGEST_FP8, LARGEST_FP8))
    elif FORM.code == "int8":
        return _round(tl.clamp(exact, -127.0, 127.0))
    else:
        return _round(tl.clamp(exact, 0.0, 15.0))


@triton.jit
def _to_three_bits(x):
    return ((x.to(tl.int32, bitcast=True) + 2**19) & -(2**20)).to(tl.float32, bitcast=True)


@triton.jit
def _pack(exact, FORM: tl.constexpr):
    PER_WORD: tl.constexpr = FORM.per_word
    if FORM.code == "fp8":
        # This moves e4m3's exponents, subnormal ones too, onto float32's lowest.
        bits = (tl.minimum(tl.abs(exact), LARGEST_FP8) * 2.0**-120).to(tl.int32, bitcast=True)
        codes = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) | tl.where(exact < 0, 0x80, 0)
    else:
        codes = _nearest(exact, FORM).to(tl.int32) & 0xFF
    codes = codes.reshape(exact.shape[0], exact.shape[1] // PER_WORD, PER_WORD)
    return tl.sum(codes << (tl.arange(0, PER_WORD) * (16 // PER_WORD))[None, None, :], 2).to(
        tl.int16
    )
