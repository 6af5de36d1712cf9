"""Loading a block of a KV source into registers: in parts, with zeros where it is not live."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import load_entries
from heedful._backends.common.kernels.dequantize import dequantize, scale_and_shift, split_parts
from heedful._backends.common.kernels.stored import row_pointers, row_tile


@triton.jit
def load_keys(source, place, FORM: tl.constexpr):
    return _load_side(source.k, source.k_scales, source.k_offsets, source.k_strides, place, FORM)


@triton.jit
def load_restored(source, head, slots, place, FORM: tl.constexpr, DIM: tl.constexpr):
    """Keys with their centres, for slots in any order. `head` counts through all items."""
    DATA: tl.constexpr = FORM.data
    keys = load_keys(source, place, FORM)
    if source.centres is not None:
        dims = tl.arange(0, DATA.block * FORM.per_word)
        entries = load_entries(source, head, slots, are_centred(source, place, FORM), dims, DIM)
        centres, restored = split_parts(entries.to(tl.float32), FORM.per_word), ()
        for part in tl.static_range(len(keys)):
            restored += ((keys[part].to(tl.float32) + centres[part]).to(keys[part].dtype),)
        keys = restored
    return keys


@triton.jit
def load_values(source, place, FORM: tl.constexpr):
    return _load_side(source.v, source.v_scales, source.v_offsets, source.v_strides, place, FORM)


@triton.jit
def are_centred(source, place, FORM: tl.constexpr):
    """Which keys were stored less their entry in the table of centres."""
    SCALES: tl.constexpr = FORM.scales
    pointers = row_pointers(source.k_scales, source.k_strides.scales, place, SCALES)
    return tl.load(pointers, place.live[:, None], other=0).reshape(place.live.shape[0]) < 0


@triton.jit
def load_rows(tensor, strides, place, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, tl.arange(0, LAYOUT.block), LAYOUT)
    return tl.load(pointers, inside, other=0)


@triton.jit
def _load_side(data, scales, offsets, strides, place, FORM: tl.constexpr):
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    OFFSETS: tl.constexpr = FORM.offsets
    rows = load_rows(data, strides.data, place, DATA)
    if scales is None:
        return (rows,)
    else:
        loaded = (load_rows(scales, strides.scales, place, SCALES),)
        if offsets is not None:
            loaded += (load_rows(offsets, strides.offsets, place, OFFSETS),)
        scale, shift = scale_and_shift(loaded, FORM)
        return dequantize(rows, _spread(scale, rows), _spread(shift, rows), FORM)


@triton.jit
def _spread(by_group, words):
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    if GROUPS > 1:
        repeated = by_group[:, :, None].broadcast_to(ROWS, GROUPS, words.shape[1] // GROUPS)
        by_group = repeated.reshape(ROWS, words.shape[1])
    return by_group
