"""The drop-in against the function that it replaces."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import heedful
from heedful import scaled_dot_product_attention as sdpa

# The leading dimensions of query, key, value and mask.
BROADCASTS = [
    [(), (), (), ()],
    [(3,), (3,), (3,), (3,)],
    [(3,), (), (), ()],
    [(), (3,), (3,), ()],
    [(2, 3), (2, 3), (2, 3), (2, 1)],
    [(2, 3), (1, 3), (1, 3), (3,)],
    [(1, 3), (2, 3), (2, 3), ()],
    [(2, 3), (2, 1), (2, 1), (1, 3)],
    [(2, 1), (2, 3), (2, 3), ()],
    [(2, 3), (2, 1), (3,), ()],
    [(2, 2, 3), (2, 2, 3), (2, 2, 3), (2, 2, 3)],
    [(2, 2, 3), (2, 2, 3), (2, 2, 3), (2, 1, 1)],
    [(2, 2, 3), (2, 3), (1, 1, 3), (2, 1)],
    [(2, 0, 3), (2, 0, 3), (2, 0, 3), ()],
]


def pytorch(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        wide = [x.double() if x.is_floating_point() else x for x in tensors]
        return F.scaled_dot_product_attention(*wide, **options)


def assert_matches(*tensors, **options):
    out = sdpa(*tensors, **options)
    tolerance = 8 * torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.double(), pytorch(*tensors, **options), atol=tolerance, rtol=0)


@pytest.mark.parametrize("leading", BROADCASTS, ids=str)
def test_ranks_and_broadcasting(backend, leading):
    sizes = [(5, 16), (7, 16), (7, 8), (5, 7)]
    q, k, v, mask = (backend.randn(*a, *b) for a, b in zip(leading, sizes, strict=True))
    assert_matches(q, k, v, is_causal=True, scale=0.2)
    assert_matches(q, k, v, mask)
    assert_matches(q, k, v, mask > -1)


@pytest.mark.parametrize("heads", [(6, 2, 2), (6, 1, 1), (6, 2, 3), (6, 1, 3)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)], ids=len)
def test_grouped_heads(backend, heads, batch):
    assert_matches(*(backend.randn(*batch, h, 5, 16) for h in heads), enable_gqa=True)


def test_float64_and_wide_heads():
    assert_matches(*torch.randn(3, 2, 2, 9, 8, dtype=torch.float64), is_causal=True)
    assert_matches(*torch.randn(3, 1, 1, 4, 600, dtype=torch.float64))


def test_mask_and_causal_combine():
    q, k, v, mask = torch.randn(4, 1, 2, 8, 8)
    both = mask.masked_fill(torch.ones(8, 8).tril() == 0, -torch.inf)
    torch.testing.assert_close(sdpa(q, k, v, mask, is_causal=True), sdpa(q, k, v, both))


@pytest.mark.parametrize("make_bias", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(make_bias):
    q, (k, v) = torch.randn(1, 2, 3, 8), torch.randn(2, 1, 2, 7, 8)
    expected = F.scaled_dot_product_attention(q, k, v, make_bias(3, 7))
    torch.testing.assert_close(sdpa(q, k, v, make_bias(3, 7)), expected)


def test_autocast(backend):
    q, k, v, mask = backend.randn(4, 1, 2, 16, 16, dtype=torch.float32)
    for options in ({}, {"softcap": 2.0, "mask": mask}):
        with torch.autocast(backend.device, torch.float16):
            out = heedful.attention(q, k.half(), v, **options)
        assert torch.equal(out, heedful.attention(q.half(), k.half(), v.half(), **options))
    with torch.autocast(backend.device, torch.float16):
        assert sdpa(q[0], k[0], v[0]).dtype == F.scaled_dot_product_attention(q, k, v).dtype


def test_autocast_leaves_float64():
    q = torch.randn(1, 1, 4, 8, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert sdpa(q, q, q).dtype == torch.float64


def is_patched():
    q = torch.ones(1, 1, 4, 8)
    try:
        with heedful.use_backend("hopper"):
            F.scaled_dot_product_attention(q, q, q)
    except heedful.UnsupportedError:
        return True
    return False


def test_patch_reaches_pytorch_modules_and_is_undone():
    layer, x = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 3, 16)
    expected = layer(x, x, x, need_weights=False)[0]
    with pytest.raises(KeyError), heedful.patch_sdpa():
        with heedful.patch_sdpa():
            torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected)
        with pytest.raises(heedful.UnsupportedError), heedful.use_backend("hopper"):
            layer(x, x, x, need_weights=False)
        raise KeyError
    assert not is_patched()


def test_patches_may_end_in_any_order():
    other = heedful.patch_sdpa()
    with heedful.patch_sdpa():
        thread = threading.Thread(target=other.__enter__)
        thread.start()
        thread.join()
    assert is_patched()
    other.__exit__(None, None, None)
    assert not is_patched()


def test_what_is_not_a_dense_tensor_is_refused():
    q = torch.randn(1, 2, 3, 8)
    for value in (None, q.numpy(), q.to_sparse()):
        with pytest.raises(TypeError, match="value: expected a"):
            sdpa(q, q, value)
