"""`heedful.compat.fbgemm`, on rows written and read here by FBGEMM's published layout."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from support import assert_ragged_close

from heedful.compat.fbgemm import gqa_attn_splitk

BF16, FP8, INT4 = range(3)


def int4_rows(x, groups):
    """The bytes, and the values that they stand for."""
    x = x.float().unflatten(-1, (groups, -1))
    low, high = x.aminmax(dim=-1, keepdim=True)
    codes = ((x - low) * 15 / (high - low)).round()
    header = torch.cat([(high - low) / 15, low], -1).half()
    nibbles = codes.flatten(-2).to(torch.uint8)
    parts = header.flatten(-2).view(torch.uint8), nibbles[..., ::2] | nibbles[..., 1::2] << 4
    values = (codes * header[..., :1].float() + header[..., 1:].float()).half()
    return torch.cat(parts, -1), values.flatten(-2)


def fp8_rows(x):
    low, high = x.float().aminmax(dim=-1, keepdim=True)
    header = torch.cat([(high - low) / 2 / 448, (high + low) / 2], -1).half()
    scale, shift = header.float().split(1, -1)
    codes = ((x - shift) / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    values = (codes.float() * scale + shift).half()
    return torch.cat([header.view(torch.uint8), codes.view(torch.uint8)], -1), values


def make_call(backend, kind, groups, lengths, heads=(8, 1), dim=128):
    """The tensors of a call, with garbage past the lengths; and q, k and v, heads first."""
    q = backend.randn(len(lengths), 1, heads[0], dim, dtype=backend.half)
    caches, values = [], []
    for _ in range(2):
        x = backend.randn(len(lengths), max(lengths) + 3, heads[1], dim, dtype=backend.half) + 0.5
        rows, meant = (
            (x, x) if kind == BF16 else fp8_rows(x) if kind == FP8 else int4_rows(x, groups)
        )
        for row, length in zip(rows, lengths, strict=True):
            row[length:] = math.nan if kind == BF16 else 255
        caches.append(rows)
        values.append(meant.to(q.dtype).transpose(1, 2))
    positions = backend.tensor(lengths, torch.int32) - 1
    return (q, *caches, positions), (q.transpose(1, 2), *values)


@pytest.mark.parametrize(
    ("kind", "groups", "splits"),
    [(BF16, 1, 1), (BF16, 1, 13), (FP8, 1, 4), (INT4, 1, 8), (INT4, 2, 1), (INT4, 4, 2),
     (INT4, 8, 4)],
)  # fmt: skip
def test_output_and_splits(backend, kind, groups, splits):
    lengths = [700, 1, 65]
    tensors, (q, k, v) = make_call(backend, kind, groups, lengths)
    out, sums, stats = gqa_attn_splitk(*tensors, 0.1, splits, groups, True, kind)
    assert_ragged_close(out.transpose(1, 2), q, k, v, lengths, scale=0.1)
    assert sums.shape == (3, splits, 8, 128) and stats.shape == (3, 2, splits, 8)
    assert sums.dtype == stats.dtype == torch.float32
    for item, length in enumerate(lengths):
        for split, keys in enumerate(torch.arange(length).split(math.ceil(length / splits))):
            scores = 0.1 * q[item, :, 0].float() @ k[item, 0, keys].float().T
            weights = (scores - scores.amax(1, keepdim=True)).exp()
            expected = torch.stack([scores.amax(1), weights.sum(1)])
            torch.testing.assert_close(stats[item, :, split], expected, atol=1e-4, rtol=1e-4)
            error = sums[item, split] - weights @ v[item, 0, keys].float()
            assert (error.abs() <= 0.02 * weights.sum(1, keepdim=True)).all()


@pytest.mark.parametrize("encoding", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_every_fp8_code_in_both_encodings(backend, encoding):
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1, 1, 1).expand(-1, 1, 1, 16)
    header = torch.tensor([0.5, 0], dtype=torch.float16).view(torch.uint8).expand(256, 1, 1, -1)
    values = backend.tensor(torch.cat([header, codes], 3)).view(4, 64, 1, 1, 20).transpose(1, 3)
    values = values[:, 0]  # four sequences of one token, with a code for each of 64 heads
    q, positions = backend.randn(4, 1, 64, 16), backend.tensor([0] * 4, torch.int32)
    keys = torch.zeros_like(values)
    out = gqa_attn_splitk(q, keys, values, positions, 1.0, 1, 1, True, FP8, fp8_dtype=encoding)[0]
    expected = (codes.contiguous().view(encoding).float() / 2).half().view(out.shape)
    torch.testing.assert_close(out.cpu(), expected, atol=0, rtol=0, equal_nan=True)
    with pytest.raises(TypeError, match="fp8_dtype: expected"):
        gqa_attn_splitk(q, keys, values, positions, 1.0, 1, fp8_dtype=torch.float16)


def test_known_bytes(backend):
    row = [0x00, 0x38, 0x00, 0xC0] + [0x21, 0xF0] * 32  # scale 0.5, shift -2; codes 1, 2, 0, 15
    cache = backend.tensor(row, torch.uint8).view(1, 1, 1, 68)
    q = backend.randn(1, 1, 1, 128, dtype=backend.half)
    out = gqa_attn_splitk(q, cache, cache, backend.tensor([0], torch.int32), 1.0, 1)[0]
    assert out.flatten().tolist() == [-1.5, -1, -2, 5.5] * 32


def test_a_nan_code_gives_nan(backend):
    tensors, _ = make_call(backend, FP8, 1, [9, 9])
    tensors[1][0, 3, 0, 20] = 0x7F
    out = gqa_attn_splitk(*tensors, 0.1, 2, cache_logical_dtype_int=FP8)[0]
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_without_tensor_cores_it_returns_probabilities_and_products(backend):
    tensors, (q, k, v) = make_call(backend, INT4, 2, [90, 7])
    out, weights, products = gqa_attn_splitk(*tensors, 0.1, 4, 2, False)
    assert_ragged_close(out.transpose(1, 2), q, k, v, [90, 7], scale=0.1)
    assert weights.shape == products.shape == (2, 8, 93) and not weights[1, :, 7:].any()
    expected = q[1, :, 0].float() @ k[1, 0, :7].float().T
    torch.testing.assert_close(products[1, :, :7], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(weights[1, :, :7], (0.1 * expected).softmax(1))


@pytest.mark.parametrize(("heads", "length"), [((6, 2), 17000), ((80, 1), 100)])
def test_past_the_limits_of_the_original(backend, heads, length):
    tensors, values = make_call(backend, INT4, 1, [length], heads, 64)
    out, sums, stats = gqa_attn_splitk(*tensors, 0.1, 3)
    assert_ragged_close(out.transpose(1, 2), *values, [length], scale=0.1)
    shares = (stats[:, 0] - stats[:, 0].amax(1, keepdim=True)).exp()
    merged = (sums * shares[..., None]).sum(1) / (stats[:, 1] * shares).sum(1)[..., None]
    torch.testing.assert_close(merged.to(out.dtype), out[:, 0])


def test_an_empty_batch(backend):
    tensors, _ = make_call(backend, INT4, 1, [5])
    results = gqa_attn_splitk(*(x[:0] for x in tensors), 0.1, 2)
    assert [x.shape for x in results] == [(0, 1, 8, 128), (0, 2, 8, 128), (0, 2, 2, 8)]


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_bad_arguments(backend):
    (q, k, v, positions), _ = make_call(backend, INT4, 4, [5])
    for arguments, message in [
        ((q, k, v, positions, 0.1, 2), "cache_K: expected rows of 68"),
        ((q, k, v, positions, 0.1, 2, 3), "kv_cache_quant_num_groups"),
        ((q, k, v, positions, 0.1, 0, 4), "num_split_ks"),
        ((q, k, v, positions + 4, 0.1, 2, 4), "lengths.* found 9"),
        ((q, k, v, positions.float(), 0.1, 2, 4), "seq_positions"),
        ((q, k, v[:, 1:], positions, 0.1, 2, 4), "cache_V"),
        ((q.expand(1, 2, 8, 128), k, v, positions, 0.1, 2, 4), "XQ: expected one token"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gqa_attn_splitk(*arguments)


def test_the_benchmark_tells_wrong_results(capsys):
    def wrong_sums(*arguments):
        out, sums, stats = gqa_attn_splitk(*arguments)
        return out, sums * 1.02, stats

    report = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/fbgemm.py"))["report"]
    assert report(gqa_attn_splitk, [2], 200, [2], torch.device("cpu")) != 1
    assert capsys.readouterr().out.count("2 splits") == 8
    assert report(wrong_sums, [2], 200, [2], torch.device("cpu")) == 1
