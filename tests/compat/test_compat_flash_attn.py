"""`heedful.compat.flash_attn`, against flash-attn 2's documented meaning in float64."""

import math

import pytest
import torch
from conftest import HAS_GPU
from support import (
    assert_close,
    assert_lse_close,
    assert_ragged_close,
    boundaries,
    packed_reference,
)

from heedful.compat import flash_attn
from heedful.compat.flash_attn import flash_attn_with_kvcache

# Their keywords, and ours for the same thing.
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    ({"window_size": (9, -1), "softcap": 2.0}, {"window": (9, None), "softcap": 2.0}),
    ({"causal": True, "window_size": [5, 7]}, {"window": (5, 0)}),
]


def check(out, q, k, v, lengths, **options):
    assert out.is_contiguous()
    assert_ragged_close(*(x.transpose(1, 2) for x in (out, q, k, v)), lengths, **options)


def rotated(x, angles, positions, interleaved):
    """By complex multiplication. `positions` is [batch, tokens]."""
    width = 2 * angles.shape[1]
    head = x[..., :width].double()
    pairs = head.unflatten(3, (-1, 2)) if interleaved else head.unflatten(3, (2, -1)).mT
    turns = torch.complex(angles.cos().double(), angles.sin().double())[positions][:, :, None]
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(3), x[..., width:]], 3).to(x)


@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_batches(backend, theirs, ours):
    q, kv = backend.randn(2, 30, 4, 64), backend.randn(2, 50, 2, 2, 64)
    slopes = backend.tensor(torch.rand(2, 4) / 4)
    out, lse, _ = flash_attn.flash_attn_func(
        q, *kv.unbind(2), alibi_slopes=slopes, return_attn_probs=True, **theirs
    )
    check(out, q, *kv.unbind(2), [50, 50], lse=lse, alibi=slopes, **ours)
    packed = flash_attn.flash_attn_kvpacked_func(q, kv, alibi_slopes=slopes, **theirs)
    assert torch.equal(packed, out)
    qkv = backend.randn(2, 30, 3, 2, 64)
    check(flash_attn.flash_attn_qkvpacked_func(qkv, **theirs), *qkv.unbind(2), [30, 30], **ours)


@pytest.mark.parametrize(("theirs", "ours"), OPTIONS[1:3])
def test_packed_sequences(backend, theirs, ours):
    def assert_right(out, q, k, v, cu_q, cu_k):
        truth, plain = (
            packed_reference(q, k, v, cu_q, cu_k, x, **ours) for x in (torch.float64, q.dtype)
        )
        assert_close(out, truth[0], plain[0])
        return truth[1]

    q, kv, qkv = backend.randn(25, 4, 64), backend.randn(70, 2, 2, 64), backend.randn(25, 3, 2, 64)
    cu_q, cu_k = boundaries(backend, [5, 0, 20]), boundaries(backend, [40, 9, 21])
    rest = (cu_q, cu_k, 20, 40)
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q, *kv.unbind(1), *rest, return_attn_probs=True, **theirs
    )
    true_lse = assert_right(out, q, *kv.unbind(1), cu_q, cu_k)
    assert_lse_close(lse, true_lse)
    assert torch.equal(flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *rest, **theirs), out)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cu_q, 20, **theirs)
    assert_right(out, *qkv.unbind(1), cu_q, cu_q)

    table = backend.tensor([[4, 0, 2], [5, -1, -1], [1, 3, -1]], torch.int32)
    pool = kv.new_full((6, 16, 2, 2, 64), math.nan)
    for row, tokens in zip(table, kv.split([40, 9, 21]), strict=True):
        for page, part in zip(row, tokens.split(16), strict=False):
            pool[page, : len(part)] = part
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q, *pool.unbind(2), *rest, return_attn_probs=True, block_table=table, **theirs
    )
    assert_right(out, q, *kv.unbind(1), cu_q, cu_k)
    assert_lse_close(lse, true_lse)


def test_gradients_flow():
    qkv = torch.randn(1, 5, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: flash_attn.flash_attn_qkvpacked_func(x, causal=True), qkv
    )


@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_cache_with_batch_index_and_left_padding(backend, theirs, ours):
    caches, q, new = (
        backend.randn(2, 4, 400, 2, 64), backend.randn(2, 3, 4, 64), backend.randn(2, 2, 3, 2, 64)
    )  # fmt: skip
    lengths, rows, pads = (backend.tensor(x, torch.int32) for x in ([390, 7], [3, 1], [37, 7]))
    caches[:, 3, :37] = caches[:, 1] = math.nan
    expected = caches.clone()
    expected[:, 3, 390:393], expected[:, 1, 7:10] = new[:, 0], new[:, 1]
    out, lse = flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=lengths, cache_batch_idx=rows, cache_leftpad=pads,
        return_softmax_lse=True, **theirs,
    )  # fmt: skip
    torch.testing.assert_close(caches, expected, atol=0, rtol=0, equal_nan=True)
    assert lengths.tolist() == [390, 7]
    live = torch.stack([expected[:, 3, 37:393], expected[:, 1, 7:363]], 1)
    check(out, q, *live, [356, 3], lse=lse, **ours)


@pytest.mark.parametrize("splits", [0, 1, 5, 49])
def test_cache_with_a_block_table(backend, splits):
    pools, q, new = (
        backend.randn(2, 5, 256, 2, 64), backend.randn(2, 2, 4, 64), backend.randn(2, 2, 2, 2, 64)
    )  # fmt: skip
    table, lengths = (backend.tensor(x, torch.int32) for x in ([[4, 1], [0, 2]], [255, 400]))
    out = flash_attn_with_kvcache(
        q, *pools, *new, cache_seqlens=lengths, block_table=table, causal=True, num_splits=splits
    )
    rows = pools[:, table].flatten(2, 3)
    assert torch.equal(torch.stack([rows[:, 0, 255:257], rows[:, 1, 400:402]], 1), new)
    check(out, q, *rows, [257, 402], causal=True)


def test_cache_with_a_long_chunk(backend):
    heads = 2 if backend.device == "cpu" else 32
    caches, (q, k, v) = backend.randn(2, 2, 200, heads, 64), backend.randn(3, 2, 130, heads, 64)
    lengths = backend.tensor([70, 0], torch.int32)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, causal=True)
    assert torch.equal(caches[1, 0, 70:], v[0])
    check(out, q, *caches, [200, 130], causal=True)


def test_cache_lengths_as_a_number_or_none(backend):
    caches, q = backend.randn(2, 3, 90, 2, 64), backend.randn(2, 1, 4, 64)
    check(flash_attn_with_kvcache(q, *caches), q, *caches[:, :2], [90, 90])
    check(flash_attn_with_kvcache(q, *caches, cache_seqlens=9), q, *caches[:, :2], [9, 9])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(backend, interleaved, causal):
    caches, q, (k, v) = (
        backend.randn(2, 2, 60, 2, 64), backend.randn(2, 3, 4, 64), backend.randn(2, 2, 3, 2, 64)
    )  # fmt: skip
    lengths, angles = backend.tensor([50, 4], torch.int32), backend.tensor(6 * torch.rand(60, 16))
    out = flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), lengths,
        causal=causal, rotary_interleaved=interleaved,
    )  # fmt: skip
    steps = backend.tensor([0, 1, 2])
    written = torch.stack([caches[0, 0, 50:53], caches[0, 1, 4:7]])
    torch.testing.assert_close(written, rotated(k, angles, lengths[:, None] + steps, interleaved))
    q = rotated(q, angles, lengths[:, None] + steps * causal, interleaved)
    check(out, q, *caches, [53, 7], causal=causal)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("window", [(-1, -1), (20, 0), (7, 3)])
def test_matches_the_flash_attn_kernels_inside_pytorch(window):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("PyTorch has those kernels for NVIDIA from compute capability 8.0")
    q, k, v = (torch.randn(2, n, 4, 64, device="cuda").half() for n in (70, 200, 200))
    theirs = torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, 70, 200, 0.0, False, False,
        window_size_left=window[0], window_size_right=window[1],
    )  # fmt: skip
    ours = flash_attn.flash_attn_func(q, k, v, window_size=window, return_attn_probs=True)
    torch.testing.assert_close(ours[:2], theirs[:2], atol=2e-3, rtol=1e-3)


def test_refused_calls_write_nothing():
    caches, (q, k, v) = torch.zeros(2, 2, 8, 2, 16), torch.ones(3, 2, 3, 2, 16)
    pair, table = torch.tensor([0, 1], dtype=torch.int32), torch.ones(8, 4)
    for options, message in [
        ({"cache_seqlens": None}, "cache_seqlens: expected room"),
        ({"cache_seqlens": pair + 5}, "lengths.* found 9"),
        ({"v": None}, "v: expected a tensor"),
        ({"cache_batch_idx": pair + 1}, "rows: .* found 2"),
        ({"block_table": pair[:, None], "cache_leftpad": pair}, "block_table"),
        ({"block_table": pair[:, None] + 1}, "page table: .* found 2"),
        ({"rotary_cos": table}, "rotary_sin"),
        ({"rotary_cos": table[1:], "rotary_sin": table[1:]}, "rotary_cos: expected .8 positions"),
        ({"window_size": 3}, "window_size"),
        ({"num_splits": 129}, "num_splits"),
        ({"alibi_slopes": torch.ones(3)}, "alibi"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v, "cache_seqlens": 0} | options)
    assert not caches.any()
