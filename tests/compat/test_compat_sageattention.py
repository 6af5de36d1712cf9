"""`heedful.compat.sageattention`, against float64 by the error rule of 8-bit products."""

import pytest
import torch
from conftest import skip_if_refused
from support import boundaries
from torch.nn.functional import scaled_dot_product_attention

import heedful
from heedful._spec.eight_bit_error import BARS, relative_error
from heedful.compat import sageattention
from heedful.compat.sageattention import sageattn


def check(out, q, k, v, precision="int8", **options):
    truth = scaled_dot_product_attention(
        *(x.double() for x in (q, k, v)), enable_gqa=True, **options
    )
    assert BARS[precision] / 4 < relative_error(out, truth) <= BARS[precision]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("sageattn", "int8"),
        ("sageattn_qk_int8_pv_fp16_triton", "int8"),
        ("sageattn_qk_int8_pv_fp16_cuda", "int8"),
        ("sageattn_qk_int8_pv_fp8_cuda", "fp8"),
        ("sageattn_qk_int8_pv_fp8_cuda_sm90", "fp8"),
    ],
)
def test_each_function_in_both_layouts(name, precision):
    q, (k, v) = torch.randn(2, 4, 50, 64).half(), torch.randn(2, 2, 2, 70, 64).half()
    call, options = getattr(sageattention, name), {"is_causal": True, "sm_scale": 0.1}
    out, lse = call(q, k, v, return_lse=True, **options)
    check(out, q, k, v, precision, is_causal=True, scale=0.1)
    assert lse.shape == (2, 4, 50)
    other = call(*(x.transpose(1, 2).contiguous() for x in (q, k, v)), "NHD", **options)
    assert other.is_contiguous()
    torch.testing.assert_close(other.transpose(1, 2), out)


def test_it_follows_pytorchs_keywords(backend):
    q, k, v = backend.randn(3, 1, 2, 40, 64)
    options = {"attn_mask": backend.tensor(torch.rand(40, 40) < 0.5), "scale": 0.1}
    with skip_if_refused():
        check(sageattn(q, k, v, dropout_p=0.0, **options), q, k, v, **options)


def test_packed_sequences(backend):
    q, (k, v) = backend.randn(50, 2, 64), backend.randn(2, 70, 2, 64)
    cu_q, cu_k = boundaries(backend, [20, 30]), boundaries(backend, [25, 45])
    with skip_if_refused():
        out = sageattention.sageattn_varlen(q, k, v, cu_q, cu_k, 30, 45)
    check(*(x.transpose(0, 1) for x in (out[20:], q[20:], k[25:], v[25:])))
    out = sageattention.sageattn_varlen(q, k, v, cu_q, cu_q.clone(), 30, 30, True)
    check(*(x[20:50].transpose(0, 1) for x in (out, q, k, v)), is_causal=True)
    if backend.device == "cpu":
        with pytest.raises(ValueError, match="is_causal: expected as many"):
            sageattention.sageattn_varlen(q, k, v, cu_q, cu_k, 30, 45, True)
    else:
        assert sageattention.sageattn_varlen(q, k, v, cu_q, cu_k, 30, 45, True).isnan().all()


def test_mistakes():
    x = torch.randn(1, 1, 8, 64)
    for options, message in [
        ({"tensor_layout": "BHND"}, "tensor_layout"),
        ({"window_size": (1, 1)}, "window_size"),
        ({"precision": None}, "precision"),
        ({"scale": 1.0, "sm_scale": 1.0}, "no sm_scale"),
        ({"dropout_p": 0.1}, "dropout"),
        ({"q": x.clone().requires_grad_()}, "gradient"),
    ]:
        with pytest.raises((TypeError, ValueError, heedful.UnsupportedError), match=message):
            sageattn(**{"q": x, "k": x, "v": x} | options)
