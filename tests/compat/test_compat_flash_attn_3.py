"""`heedful.compat.flash_attn_interface`, against FlashAttention-3's meaning in float64."""

import itertools

import pytest
import torch
from conftest import skip_if_refused
from support import assert_close, boundaries
from test_compat_flash_attn import rotated

from heedful.compat import flash_attn_interface as fa3

FP8 = torch.float8_e4m3fn


def formula(q, k, v, dtype, qv=None, causal=False, attention_chunk=0):
    """For one sequence, `[tokens, heads, dim]`."""
    k, v = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.to(dtype), k)
    if qv is not None:
        scores = scores + torch.einsum("ihd,jhd->hij", qv.to(dtype), v)
    scores = scores * (q.shape[2] + (0 if qv is None else qv.shape[2])) ** -0.5
    j = torch.arange(len(k), device=q.device)
    p = j[len(k) - len(q) :, None]
    if causal:
        scores = scores.masked_fill(j > p, -torch.inf)
    if attention_chunk:
        scores = scores.masked_fill(j // attention_chunk != p // attention_chunk, -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(2), v)


def check(out, q, k, v, **options):
    assert_close(out, *(formula(q, k, v, x, **options) for x in (torch.float64, out.dtype)))


@pytest.mark.parametrize("chunk", [0, 7])
def test_batches_with_qv_and_chunks(backend, chunk):
    (q, qv), (k, v) = backend.randn(2, 2, 9, 4, 64), backend.randn(2, 2, 30, 2, 64)
    options = {"causal": True, "attention_chunk": chunk}
    out, lse = fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **options)
    assert lse.shape == (2, 4, 9)
    check(out[1], q[1], k[1], v[1], qv=qv[1], **options)
    out = fa3.flash_attn_qkvpacked_func(
        torch.cat([q, k[:, :9], v[:, :9]], 2), num_heads_q=4, **options
    )
    check(out[0], q[0], k[0, :9], v[0, :9], **options)


def test_unused_tokens_are_never_read(backend):
    q, (k, v) = backend.randn(12, 4, 64), backend.randn(2, 40, 2, 64)
    q[3:5] = k[10:15] = k[35:] = torch.nan
    out = fa3.flash_attn_varlen_func(
        q, k, v, boundaries(backend, [5, 7]), boundaries(backend, [15, 25]), 7, 25,
        *(backend.tensor(x, torch.int32) for x in ([3, 7], [10, 20])), causal=True,
    )  # fmt: skip
    check(out[:3], q[:3], k[:10], v[:10], causal=True)
    check(out[5:], q[5:], k[15:35], v[15:35], causal=True)
    assert not out[3:5].any()


@pytest.mark.parametrize("call", [fa3.flash_attn_func, fa3.flash_attn_with_kvcache])
def test_fp8_inputs_with_descales(backend, call):
    if backend.interpreted:
        pytest.skip("Triton's interpreter has no bfloat16")
    q, (k, v) = backend.randn(2, 3, 4, 64, dtype=FP8), backend.randn(2, 2, 30, 2, 64, dtype=FP8)
    descales = backend.tensor(torch.rand(3, 2, 2) + 0.5)
    with skip_if_refused():
        out = call(q, k, v, q_descale=descales[0], k_descale=descales[1], v_descale=descales[2])
    assert out.dtype == torch.bfloat16
    q, k, v = (
        x[1].double() * factors[1].repeat_interleave(x.shape[2] // 2)[:, None]
        for x, factors in zip((q, k, v), descales, strict=True)
    )
    check(out[1], q, k, v)


@pytest.mark.parametrize("chunk", [0, 8])
def test_a_packed_step_over_pages(backend, chunk):
    counts, lengths, pads, rows = [1, 0, 6], [20, 3, 13], [2, 0, 5], [2, 0, 1]
    pools, q, (k, v) = (
        backend.randn(2, 6, 16, 2, 64), backend.randn(7, 4, 64), backend.randn(2, 7, 2, 64)
    )  # fmt: skip
    table, angles = backend.tensor([[4, 1], [0, 2], [5, 3]], torch.int32), 6 * torch.rand(32, 16)
    angles, cu = backend.tensor(angles), boundaries(backend, counts)
    expected = pools[:, table].flatten(2, 3)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *pools, k, v, None, angles.cos(), angles.sin(),
        *(backend.tensor(x, torch.int32) for x in (lengths, rows, pads)), table, cu, cu, 6,
        causal=True, attention_chunk=chunk, return_softmax_lse=True,
    )  # fmt: skip
    assert lse.shape == (4, 7)
    found = pools[:, table].flatten(2, 3)
    for item, (first, last) in enumerate(itertools.pairwise(cu.tolist())):
        if first < last:
            row, slots = rows[item], backend.tensor(range(last - first)) + lengths[item]
            turned = [rotated(x[None, first:last], angles, slots[None], True)[0] for x in (q, k)]
            expected[0, row, slots], expected[1, row, slots] = turned[1], v[first:last]
            live = found[:, row, pads[item] : slots[-1] + 1]
            check(out[first:last], turned[0], *live, causal=True, attention_chunk=chunk)
    torch.testing.assert_close(found, expected)


def test_appending_to_an_fp8_cache():
    caches, (q, k, v) = torch.randn(2, 2, 9, 2, 16).to(FP8), torch.randn(3, 2, 2, 2, 16).to(FP8)
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=5)
    assert torch.equal(caches[:, :, 5:7].float(), torch.stack([k.float(), v.float()]))
    check(out[1], q[1], *caches[:, 1, :7])


def test_a_latent_cache(backend):
    latent, q, qv = (backend.randn(2, n, h, d) for n, h, d in ((20, 1, 96), (1, 4, 32), (1, 4, 64)))
    (v, k), (new_v, new_k) = (x.split([64, 32], 3) for x in (latent, backend.randn(2, 1, 1, 96)))
    with skip_if_refused():
        out = fa3.flash_attn_with_kvcache(q, k, v, new_k, new_v, qv, cache_seqlens=16)
    assert torch.equal(latent[:, 16:17], torch.cat([new_v, new_k], 3))
    check(out[1], q[1], k[1, :17], v[1, :17], qv=qv[1])


def test_combine():
    q, k, v = torch.randn(3, 2, 8, 2, 16)
    parts = [
        fa3.flash_attn_func(q, *x, return_attn_probs=True)
        for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    torch.testing.assert_close((out, lse.mT), fa3.flash_attn_func(q, k, v, return_attn_probs=True))


def test_refused_steps_write_nothing():
    caches, (q, k, v) = torch.zeros(2, 2, 8, 2, 16), torch.ones(3, 5, 2, 16)
    cu = torch.tensor([0, 2, 5], dtype=torch.int32)
    usual = {"q": q, "k": k, "v": v, "cache_seqlens": 0, "max_seqlen_q": 3}
    usual |= {"cu_seqlens_q": cu, "cu_seqlens_k_new": cu}
    for options, message in [
        ({"cache_seqlens": 6}, "lengths.* found 9"),
        ({"max_seqlen_q": 2}, "max_seqlen_q"),
        ({"cu_seqlens_k_new": cu + 1}, "cu_seqlens_k_new"),
        ({"cache_batch_idx": cu[:2]}, "rows: .* found 2"),
        ({"softcap": -1.0}, "softcap"),
        ({"q": q[:, :1]}, "q: expected a multiple"),
        ({"qv": q[1:]}, "qv: expected shape"),
        ({"v": v.half()}, "v: expected torch.float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fa3.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **usual | options)
    assert not caches.any()


@pytest.mark.parametrize(
    ("q_bounds", "lengths", "faulty"),
    [([0, 2, 9, 10], [9, 16, 3], range(2, 9)), ([0, 2, 8, 10], [9, 17, 3], range(2, 8))],
)
def test_a_compiled_packed_step_marks_only_the_faulty_sequence(backend, q_bounds, lengths, faulty):
    def call(cu, lengths):
        return fa3.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=lengths, cu_seqlens_q=cu, max_seqlen_q=6, causal=True
        )

    q, (k, v) = backend.randn(11, 4, 64), backend.randn(2, 3, 16, 2, 64)
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="eager")
    out = compiled(*(backend.tensor(x, torch.int32) for x in (q_bounds, lengths)))
    assert out.isnan().any((1, 2)).nonzero()[:, 0].tolist() == list(faulty)
    check(out[:2], q[:2], k[0, :9], v[0, :9], causal=True)
    assert not out[10].any()
