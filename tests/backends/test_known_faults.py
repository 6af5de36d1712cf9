"""Small inputs that have broken other attention kernels, with their right answers.

`heedful check` holds more. These need options beyond SDPA's, or ask more than it asks of a peer.
"""

import math

import pytest
import torch
from conftest import skip_if_refused
from support import boundaries, check, inputs, ramp

import heedful
from heedful import attention
from heedful import scaled_dot_product_attention as sdpa


def assert_rows(out, expected):
    expected = torch.tensor(expected, dtype=torch.float64)[:, None].expand(out.shape)
    rounding = 2 * torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.cpu().double(), expected, rtol=rounding, atol=0)


def test_padding_row_without_keys_is_zero(backend):
    mask = torch.ones(6, 10, dtype=torch.bool, device=backend.device).tril()
    mask[5] = False
    assert_rows(sdpa(*ramp(backend, 6, 10, heads=2), mask), [0, 0.5, 1, 1.5, 2, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_row_of_lowest_floats_follows_the_additive_formula(backend, dtype):
    q, k, v = inputs(backend, 3, 3, 8, heads=(1, 1), batch=1, dtype=backend.finest)
    mask = torch.ones(3, 3, dtype=dtype, device=backend.device)
    mask[0] = torch.finfo(dtype).min
    out = sdpa(q, k, v, mask)
    assert out.isfinite().all()
    torch.testing.assert_close(out[:, :, 0], v.mean(2))


def test_wholly_masked_tiles_do_not_poison_the_softmax(backend):
    mask = backend.tensor(torch.arange(1500) >= 750)
    assert_rows(sdpa(*ramp(backend, 4, 1500, 64), mask), [1124.5] * 4)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(("pitch", "offset"), [(512, 0), (512, 1), (515, 0)])
def test_one_odd_entry_of_a_mask_is_found_in_its_tile(backend, additive, pitch, offset):
    """At each byte of a word, with rows that can be read in vectors and rows that cannot."""
    rows, keys = [0, 37, 95, 129], [256, 5, 130, 511]
    q, k, v = ramp(backend, 130, 512)
    for usual in (False, True):
        visible = torch.full((130, 512), usual)
        visible[rows, keys] = not usual
        given = torch.where(visible, 0.0, -math.inf) if additive else visible
        storage = backend.tensor(given.new_zeros(130 * pitch + 1))
        mask = storage.as_strided((130, 512), (pitch, 1), offset).copy_(given)
        lse = attention(q, k, v, mask=mask, return_lse=True)[1]
        assert lse[0, 0].exp().round().tolist() == visible.sum(1).tolist()


def test_causal_corner(backend):
    wide, tall = ramp(backend, 2, 5), ramp(backend, 5, 2)
    assert_rows(sdpa(*wide, is_causal=True), [0, 0.5])
    assert_rows(sdpa(*tall, is_causal=True), [0, 0.5, 0.5, 0.5, 0.5])
    assert_rows(attention(*wide, causal=True), [1.5, 2])
    assert_rows(attention(*tall, causal=True), [0, 0, 0, 0, 0.5])


def test_window_admits_no_extra_key(backend):
    out = attention(*ramp(backend, 8, 8), causal=True, window=(3, 0))
    assert_rows(out, [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5])


def test_key_mask_with_gaps_is_not_a_length(backend):
    for keys, mean in (([1, 1, 0, 0, 1, 1, 1, 1], 23 / 6), ([0, 0, 0, 1, 1, 1, 1, 1], 5)):
        assert_rows(sdpa(*ramp(backend, 1, 8), backend.tensor(keys, torch.bool)), [mean])


def test_bias_with_unaligned_rows(backend):
    batch, heads = (1, 1) if backend.emulated else (2, 8)
    tensors = inputs(backend, 498, 498, 32, heads=(heads, heads), batch=batch)
    check(*tensors, mask=backend.randn(batch, heads, 498, 498))
    check(*tensors, mask=backend.randn(batch, heads, 498, 512)[..., 1:499])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_mask_in_another_dtype(backend, dtype):
    tensors = inputs(backend, 64, 64, heads=(2, 2), batch=1, dtype=backend.half)
    check(*tensors, mask=backend.randn(1, 2, 64, 64, dtype=dtype))


def test_very_negative_rows_are_not_zeroed(backend):
    q, k, v = ramp(backend, 1, 64, 128, dtype=backend.half)
    assert_rows(attention(q.fill_(32), k.fill_(-64), v), [31.5])


def test_softcap_is_applied(backend):
    q, k, v = ramp(backend, 1, 2)
    q[..., 0] = 1
    k[..., 0] = backend.tensor([100, 90])
    out = attention(q, k, v, scale=1, softcap=50)
    assert out[0, 0, 0, 0].item() == pytest.approx(0.29711, abs=max(1e-5, torch.finfo(q.dtype).eps))


def test_lse_is_a_natural_log_and_minus_infinity_when_empty(backend):
    q, k, v = ramp(backend, 1, 8)
    out, lse = attention(q, k, v, return_lse=True)
    assert lse.item() == pytest.approx(math.log(8))
    for options in ({"mask": backend.tensor(False)}, {"mask": backend.tensor(-math.inf)}):
        nothing, no_lse = attention(q, k, v, return_lse=True, **options)
        assert no_lse.item() == -math.inf
        merged, merged_lse = heedful.merge([nothing, out], [no_lse, lse])
        assert torch.equal(merged, out)
        assert torch.equal(merged_lse, lse)


def test_only_v_transposed(backend):
    q, k, v = inputs(backend, 62, 62, 128, heads=(16, 16), batch=1, dtype=backend.half)
    transposed = v.transpose(1, 2).contiguous().transpose(1, 2)
    assert torch.equal(attention(q, k, transposed), check(q, k, v))


def test_head_dim_72_sliced_from_nan_gives_the_same_bits(backend):
    heads = 1 if backend.emulated else 16
    wide = torch.full((3, 1, heads, 512, 128), math.nan, dtype=torch.float16, device=backend.device)
    q, k, v = wide[..., :72].normal_()
    first = check(q, k, v)
    assert all(torch.equal(attention(q, k, v), first) for _ in range(3))


def test_wider_values_keep_their_shape_under_compile(backend):
    heads = 1 if backend.emulated else 8
    q, k, v = inputs(backend, 256, 256, 128, 512, (heads, heads), 1, backend.half)
    diagonal = torch.eye(256, dtype=torch.bool, device=backend.device)
    with skip_if_refused():
        assert torch.equal(sdpa(q, k, v, diagonal), v)
    assert torch.equal(
        torch.compile(sdpa, fullgraph=True, backend="aot_eager")(q, k, v, diagonal), v
    )


def test_offsets_past_32_bits(backend):
    """Only the last rows are ever touched, so on the CPU the storage costs nothing."""
    stride = 2**30 + 64
    storage = torch.empty(2 * stride + 1024, dtype=torch.float16, device=backend.device)
    for strides in [(stride, 0, 64, 1), (64, 0, stride, 1)]:
        q, k, v = (storage.as_strided((3, 1, 3, 64), strides, 256 * i).normal_() for i in range(3))
        mask = storage.as_strided((3, 1, 3, 3), strides, 768).normal_()
        check(q, k, v, mask=mask)


def test_empty_inputs(backend):
    q, kv = backend.randn(7, 9, 0, 7), backend.randn(7, 7, 0, 7)
    with pytest.raises(ValueError, match="heads"):
        sdpa(q, kv, kv, is_causal=True)
    with skip_if_refused():
        assert sdpa(kv, kv, kv, is_causal=True).shape == kv.shape
        assert torch.equal(sdpa(backend.randn(7, 7, 3, 7), kv, kv), kv.new_zeros(7, 7, 3, 7))


def test_tokens_after_the_last_boundary_are_zero(backend):
    heads = 1 if backend.emulated else 16
    q, k, v = backend.randn(3, 946, heads, 64)
    cu = boundaries(backend, [144, 288, 512])
    torch.full_like(q, math.nan)  # the output is likely to get this memory
    out = heedful.varlen_attention(q, k, v, cu, cu, 512, 512)
    assert not out[944:].any()
    assert out[:944].isfinite().all()
