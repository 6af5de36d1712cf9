"""What several tests of the compatibility layers share."""

import torch
from support import assert_close

from heedful._spec.reference import reference
from heedful.compat.flash_attn import flash_attn_with_kvcache

# Head dim, heads, KV heads, and the tokens of successive calls.
DIALOGUES = [
    (4, 8, 4, [3, 1, 1, 5, 1, 1, 2]),
    (8, 6, 2, [3, 1, 1, 5, 1, 1]),
    (128, 24, 8, [111, 1, 1, 57, 1]),
    (64, 8, 2, [5, 1, 1, 1, 1, 3, 1]),
]


def assert_matches_formula(out, q, k, v, **options):
    truth, plain = (
        reference(*(x.transpose(1, 2) for x in (q, k, v)), dtype=dtype, **options)[0]
        for dtype in (torch.float64, out.dtype)
    )
    assert out.is_contiguous()
    assert_close(out.transpose(1, 2), truth, plain)


def rotated(x, cos, sin, interleaved):
    """Of [batch, tokens, heads, dim], as products of complex numbers."""
    pairs = torch.arange(cos.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, len(pairs) + pairs)
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos, sin)[:, :, None]
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def check_rotation(backend, dim=24, pairs=5, tokens=3, interleaved=False, layout=lambda x: x):
    k, v = (layout(x) for x in backend.randn(2, 2, tokens, 3, dim))
    caches, firsts = k.new_zeros(2, 2, 48, 3, dim), backend.tensor([7, 0], torch.int32)
    angles = backend.tensor(6 * torch.rand(48, pairs))
    tables = torch.cat([angles.cos(), angles.sin()], 1).chunk(2, 1)  # views, as servers keep them
    before = k.clone()
    flash_attn_with_kvcache(k, *caches, k, v, *tables, firsts, rotary_interleaved=interleaved)
    positions = firsts[:, None] + backend.tensor(torch.arange(tokens))
    written = caches[0, [[0], [1]], positions]
    truth = rotated(k.double(), *(x[positions].double() for x in tables), interleaved)
    assert_close(written, truth, truth.to(k.dtype))
    assert torch.equal(k, before)
