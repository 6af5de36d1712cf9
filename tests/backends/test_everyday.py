"""The kernels and schedules of everyday calls: padding, biases, short rows and odd head dims."""

import math

import pytest
import torch
from support import assert_close, check, compare_gradients, inputs, make_options, random_documents

import heedful
from heedful._backends.triton import short_rows, wide_backward
from heedful._dispatch import plans
from heedful._spec.reference import reference


@pytest.fixture
def kernels(backend, monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    if backend.name not in ("triton", "hopper"):
        pytest.skip("only the kernels have these ways")
    return backend


@pytest.fixture
def many(kernels, monkeypatch):
    """Small calls take the ways of large batches."""
    monkeypatch.setattr(short_rows, "LEAST_ROWS", 1)
    return kernels


def check_both_passes(q, k, v, **options):
    """Without `lse`, as models call it."""

    def ours(*qkv, **options):
        torch.manual_seed(5)
        return heedful.attention(*qkv, **options), None

    def truth(*qkv, dropout=0.0, **options):
        if not dropout:
            return reference(*qkv, **options)
        torch.manual_seed(5)
        blank = (x.new_zeros(*q.shape[:2], x.shape[2], 1) for x in (q, k))
        kept = heedful.attention_weights(*blank, dropout=dropout) != 0
        identity = torch.eye(k.shape[2], device=k.device).expand(*k.shape[:2], -1, -1)
        weights = reference(*qkv[:2], identity, **options)[0]
        return weights * kept / (1 - dropout) @ qkv[2].to(weights.dtype), None

    plain = truth(q, k, v, dtype=q.dtype, **options)[0]
    assert_close(ours(q, k, v, **options)[0], truth(q, k, v, **options)[0], plain)
    compare_gradients(ours, truth, (q, k, v), options)


def hide_with_least(visible, dtype):
    return torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)


def padding(backend, k_len):
    """On the right, on the left, in the middle, and throughout."""
    keys = torch.arange(k_len, device=backend.device)
    rows = keys < 70, keys >= k_len - 130, (keys < 9) | (keys >= 300), keys < 0
    return torch.stack(rows)[:, None, None]


@pytest.mark.parametrize("additive", [False, True])
def test_padding(kernels, additive):
    mask, dtype = padding(kernels, 391), torch.float32 if kernels.interpreted else torch.bfloat16
    tensors = inputs(kernels, 150, 391, heads=(2, 1), batch=4, dtype=kernels.half)
    check_both_passes(*tensors, mask=hide_with_least(mask, dtype) if additive else mask)


def test_keys_hidden_by_the_least_number_count_where_a_row_has_no_other(kernels):
    """A causal mask, and beside it one with padding on the left, whose first rows see no key."""
    tokens = torch.arange(389, device=kernels.device)
    starts = kernels.tensor([0, 140])[:, None, None, None]
    visible = (tokens <= tokens[:, None]) & (tokens >= starts)
    mask = hide_with_least(visible, torch.float32 if kernels.interpreted else torch.bfloat16)
    check_both_passes(*inputs(kernels, 389, 389, heads=(2, 1), dtype=kernels.half), mask=mask)


@pytest.mark.parametrize("rows", [1, 130])
def test_keys_hidden_by_the_least_number_are_skipped(kernels, rows):
    q, k, v = inputs(kernels, 130, 400, heads=(1, 1), batch=1, dtype=kernels.half)
    visible = torch.arange(400, device=kernels.device).repeat(rows, 1) < 100
    mask = hide_with_least(visible, torch.float32 if kernels.interpreted else torch.bfloat16)
    expected = heedful.attention(q, k, v, mask=mask)
    v[:, :, 128:] = math.nan
    assert torch.equal(heedful.attention(q, k, v, mask=mask), expected)
    mask[..., -1] = math.nan
    assert heedful.attention(q, k, v, mask=mask).isnan().all()


@pytest.mark.parametrize(("items", "k_len", "dim"), [(1, 264, 64), (2, 197, 64), (2, 200, 128)])
def test_a_bias(kernels, items, k_len, dim):
    bias = kernels.randn(items, 4, 200, k_len, dtype=kernels.half)
    bias[..., :130, 128:256] = bias[..., 7, :] = -math.inf
    check_both_passes(*inputs(kernels, 200, k_len, dim, dtype=kernels.half), mask=bias)


@pytest.mark.parametrize(("length", "dim"), [(196, 80), (236, 128), (300, 128), (240, 64)])
def test_a_bias_is_read_before_the_next_one_arrives(kernels, length, dim):
    """Only a GPU that is full of tiles delays the reads enough."""
    if kernels.emulated:
        pytest.skip("the interpreter does nothing at once")
    tensors = inputs(kernels, length, length, dim, heads=(16, 16), batch=48, dtype=kernels.half)
    bias = 3 * kernels.randn(48, 16, length, length, dtype=kernels.half)
    check_both_passes(*tensors, mask=bias)
    q, k, v = (x.detach().requires_grad_() for x in tensors)

    def without_atomics():
        out = heedful.attention(q, k, v, mask=bias)
        return out, *torch.autograd.grad(out, (k, v), out.detach())

    first = without_atomics()
    for _ in range(50):
        assert all(map(torch.equal, without_atomics(), first))


@pytest.mark.parametrize(
    ("q_len", "k_len", "dim", "heads", "names"),
    [
        (13, 16, 64, (8, 8), ("causal",)),
        (49, 49, 32, (8, 8), ("bias",)),
        (30, 27, 40, (8, 4), ("window", "softcap", "key-mask")),
        (100, 128, 64, (8, 8), ("documents", "mask")),
        (300, 77, 64, (8, 8), ("bias",)),
        (200, 60, 128, (8, 4), ()),
        (200, 150, 64, (8, 8), ()),
        (140, 140, 128, (8, 4), ("causal",)),
        (3, 150, 64, (8, 8), ()),
    ],
)
def test_many_short_rows(many, q_len, k_len, dim, heads, names):
    batch = 2 if many.emulated or q_len > 128 else 77
    heads = (heads[0] // 4, heads[1] // 4) if many.emulated else heads
    options = make_options(names, many, batch, heads[0], q_len, k_len)
    tensors = inputs(many, q_len, k_len, dim, heads=heads, batch=batch, dtype=many.half)
    check_both_passes(*tensors, **options)


def test_many_short_rows_with_dropout(many):
    tensors = inputs(many, 30, 30, heads=(2, 2), dtype=many.half)
    check_both_passes(*tensors, dropout=0.3)


@pytest.mark.parametrize(("dim", "v_dim"), [(24, 24), (80, 96), (144, 160), (192, 128)])
def test_head_dims_between_powers_of_two(kernels, dim, v_dim):
    if kernels.name != "hopper":
        pytest.skip("only hopper cuts its products")
    check_both_passes(*inputs(kernels, 200, 333, dim, v_dim, dtype=kernels.half), causal=True)


@pytest.mark.parametrize(
    ("dim", "v_dim", "names", "chunk_bytes"),
    [(512, 512, ("causal",), 2**28), (320, 264, ("window", "key-mask", "softcap"), 2**17)],
)
def test_wide_heads(kernels, monkeypatch, dim, v_dim, names, chunk_bytes):
    monkeypatch.setattr(wide_backward, "CHUNK_BYTES", chunk_bytes)
    tensors = inputs(kernels, 270, 300, dim, v_dim, heads=(2, 1), dtype=kernels.half)
    check_both_passes(*tensors, **make_options(names, kernels, 2, 2, 270, 300))


@pytest.mark.parametrize("q_len", [3, 40])
def test_few_queries_on_many_keys(kernels, q_len):
    batch = 1 if kernels.emulated else 8
    tensors = inputs(kernels, q_len, 2100, heads=(2, 2), batch=batch, dtype=kernels.half)
    check(*tensors)
    check_both_passes(*tensors)


@pytest.mark.parametrize("dim", [64, 128])
def test_users_functions_on_hopper(kernels, dim):
    if kernels.name != "hopper":
        pytest.skip("test_mods.py has the other back ends")
    gains, ids = kernels.randn(4, dtype=torch.float32), random_documents(kernels, 2, 700)
    functions = {
        "score_mod": lambda score, b, h, q, kv: score * gains[h] - (q - kv).abs() * 0.01,
        "mask_mod": lambda b, h, q, kv: (q >= kv) & (ids[b, q] == ids[b, kv]),
    }
    check_both_passes(*inputs(kernels, 600, 700, dim, dtype=kernels.half), **functions)


@pytest.mark.parametrize("names", [("causal", "key-mask"), ("window", "bias")])
def test_short_walks_in_programs_of_one_warpgroup(many, names):
    if many.name != "hopper":
        pytest.skip("only hopper has warpgroups")
    options = make_options(names, many, 40, 4, 300, 333)
    options["mask"] = options["mask"].to(many.half) if "bias" in names else options["mask"]
    check(*inputs(many, 300, 333, batch=40, dtype=many.half), **options)


@pytest.mark.parametrize(
    ("q_len", "k_len", "dim", "names"),
    [
        (150, 200, 64, ("causal",)),
        (150, 300, 128, ("causal",)),
        (50, 50, 128, ()),
        (30, 27, 64, ("bias",)),
        (70, 20, 32, ("key-mask", "softcap")),
    ],
)
def test_many_rows_in_float32(many, q_len, k_len, dim, names):
    if many.name != "triton":
        pytest.skip("hopper takes no float32")
    tensors = inputs(many, q_len, k_len, dim, heads=(2, 1), dtype=torch.float32)
    check_both_passes(*tensors, **make_options(names, many, 2, 2, q_len, k_len))


@pytest.mark.parametrize("dim", [64, 128])
def test_one_query_for_each_of_many_heads(kernels, dim):
    if kernels.name != "hopper":
        pytest.skip("only hopper has a shape for them")
    for k_len in (5, 154, 1000):
        check(*inputs(kernels, 1, k_len, dim, heads=(12, 12), batch=23, dtype=kernels.half))
