"""One contract for every back end: each option, dtype, shape and layout, against float64."""

import random

import pytest
import torch
from conftest import skip_if_refused
from support import (
    EVERYTHING,
    LAYOUTS,
    MASK_LAYOUTS,
    OPTIONS,
    additive,
    blocky_mask,
    boundaries,
    check,
    check_packed,
    inputs,
    make_options,
)

import heedful

COMBINATIONS = [pytest.param([name], id=name) for name in OPTIONS]
COMBINATIONS += [
    pytest.param(["causal", name], id=f"causal-{name}") for name in ("key-mask", "bias")
]
COMBINATIONS.append(pytest.param(EVERYTHING, id="everything"))


@pytest.mark.parametrize("names", COMBINATIONS)
def test_options(backend, names):
    for q_len, k_len in [(400, 400), (70, 333), (290, 45)]:
        options = make_options(names, backend, 2, 2, q_len, k_len)
        check(*inputs(backend, q_len, k_len, heads=(2, 1)), **options)


@pytest.mark.parametrize("names", COMBINATIONS)
def test_options_on_packed_sequences(backend, names):
    q_lengths, k_lengths = [130, 0, 1, 70, 20, 9], [130, 40, 260, 33, 0, 9]
    q = backend.randn(sum(q_lengths) + 8, 2, 64)
    k, v = backend.randn(2, sum(k_lengths) + 3, 1, 64)
    options = make_options(names, backend, 6, 2, 130, 260)
    cu_q, cu_k = boundaries(backend, q_lengths, 3), boundaries(backend, k_lengths)
    check_packed(q, k, v, cu_q, cu_k, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(1, 1), (5, 3), (32, 32), (64, 128), (72, 72), (128, 128), (192, 128), (256, 256), (512, 512)],
)
def test_dtypes_and_head_dims(backend, dtype, dim, v_dim):
    with skip_if_refused():
        check(*inputs(backend, 70, 150, dim, v_dim, (2, 1), 1, dtype), causal=True)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("names", [EVERYTHING, EVERYTHING[:-1], ["shared-mask"]], ids=len)
def test_options_at_wide_heads(backend, dim, names):
    options = make_options(names, backend, 2, 2, 272, 400)
    check(*inputs(backend, 272, 400, dim, heads=(2, 1), dtype=backend.half), **options)


@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (6, 2), (7, 7), (12, 4)], ids=str)
def test_head_groups(backend, heads):
    check(*inputs(backend, 3, 40, heads=heads))
    check(*inputs(backend, 33, 40, heads=heads), causal=True)


def test_lengths_around_tile_sizes(backend):
    for q_len, k_len in [(1, 1), (1, 129), (63, 64), (64, 65), (128, 128), (129, 127), (193, 257)]:
        for causal in (False, True):
            check(*inputs(backend, q_len, k_len, heads=(1, 1), batch=1), causal=causal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(backend, layout):
    plain = inputs(backend, 40, 70, heads=(2, 2))
    for changed in ([0], [1], [2], [0, 1, 2]):
        with skip_if_refused():
            tensors = [LAYOUTS[layout](x) if i in changed else x for i, x in enumerate(plain)]
            check(*tensors, causal=True)


def test_strided_dims_of_wide_float32_heads(backend):
    tensors = inputs(backend, 40, 70, 136, heads=(1, 1), batch=1, dtype=torch.float32)
    with skip_if_refused():
        check(*map(LAYOUTS["every-other-dim"], tensors))


def test_output_keeps_the_order_of_the_query(backend):
    q, k, v = inputs(backend, 9, 9)
    assert heedful.attention(q, k, v).is_contiguous()
    assert heedful.attention(LAYOUTS["tokens-first"](q), k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_mask_layouts(backend, layout):
    q, k, v = inputs(backend, 140, 272, heads=(2, 1))
    mask = blocky_mask(backend, 2, 2, 140, 272)
    for full in (mask, additive(mask, torch.float16)):
        check(q, k, v, mask=MASK_LAYOUTS[layout](full))


@pytest.mark.parametrize(
    ("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)], ids=str
)
@pytest.mark.parametrize("names", [["plain"], ["causal"], EVERYTHING], ids=len)
def test_empty_inputs(backend, batch, q_len, k_len, names):
    options = make_options(names, backend, batch, 4, q_len, k_len)
    out = check(*inputs(backend, q_len, k_len, batch=batch), **options)
    assert not out.any()


def test_packed_without_sequences_or_tokens(backend):
    q = backend.randn(5, 2, 64)
    for tokens, keys, cu in [(q, q, [0]), (q, q[:0], [0, 0]), (q[:0], q[:0], [0, 0, 0])]:
        cu = backend.tensor(cu)
        out = heedful.varlen_attention(tokens, keys, keys, cu, cu, 0, 0, causal=True)
        assert out.shape == tokens.shape
        assert not out.any()


def test_stray_tokens_may_outnumber_the_rows_of_a_mask(backend):
    q, k, v = backend.randn(3, 2000, 1, 64)
    cu = boundaries(backend, [5, 3])
    check_packed(q, k, v, cu, cu, mask=blocky_mask(backend, 2, 1, 5, 5))


def test_nothing_past_a_packed_sequence_is_read(backend):
    q, k, v = backend.randn(3, 300, 2, 64)
    cu = boundaries(backend, [70, 100, 50], 10)
    clean = heedful.varlen_attention(q, k, v, cu, cu, 100, 100)
    for x in (q, k, v):
        x[:10] = x[80:180] = x[230:] = torch.nan
    dirty = heedful.varlen_attention(q, k, v, cu, cu, 100, 100)
    assert dirty[80:180].isnan().all()
    dirty[80:180] = clean[80:180]
    assert torch.equal(dirty, clean)


def test_a_nan_key_reaches_only_the_rows_that_see_it(backend):
    for length in (5, 150):
        q, k, v = inputs(backend, length, length, heads=(1, 1), batch=1)
        k[:, :, length - 2, 3] = torch.nan
        allowed = torch.ones(length, length, dtype=torch.bool, device=backend.device).tril()
        for options in ({"causal": True}, {"mask": allowed}, {"mask": additive(allowed)}):
            poisoned = heedful.attention(q, k, v, **options).isnan()
            assert poisoned[:, :, -2:].all()
            assert not poisoned[:, :, :-2].any()


def test_a_row_without_keys_ignores_nan_values(backend):
    q, k, v = inputs(backend, 9, 4)
    out = heedful.attention(q, k, v.fill_(torch.nan), causal=True)
    assert not out[:, :, :5].any()


@pytest.mark.parametrize("size", [1e2, 3e3, 1e4, 1e8, 1e17])
def test_large_scores_pick_the_best_key(backend, size):
    dtype = torch.float32 if backend.interpreted and size > 1e4 else backend.half
    q, _, v = inputs(backend, 200, 200, heads=(1, 1), batch=1, dtype=dtype)
    q = q.sign() * size
    torch.testing.assert_close(heedful.attention(q, q, v, scale=0.3), v)


@pytest.mark.parametrize("dim", [64, 256])
def test_float32_sums_over_many_keys(backend, dim):
    q, k, v = inputs(backend, 40, 9000, dim, heads=(1, 1), batch=1, dtype=torch.float32)
    with skip_if_refused():
        check(q, k, v + 3)


def test_scale_of_zero_gives_the_mean(backend):
    check(*inputs(backend, 40, 70), scale=0.0, causal=True)


def test_softcap_far_above_the_scores_changes_nothing(backend):
    check(*inputs(backend, 40, 70, dtype=backend.finest), softcap=1e6)


def test_huge_window_and_prefix(backend):
    q, k, v = inputs(backend, 40, 70)
    check(q, k, v, window=(2**40, 2**40))
    check(q, k, v, causal=True, prefix=2**40)
    check(q, k, v, causal=True, prefix=backend.tensor([2**40, -(2**40)]))


def test_an_id_that_returns_starts_a_new_document(backend):
    q, k, v = inputs(backend, 6, 6, batch=1)
    again, distinct = backend.tensor([[[4, 4, 9, 9, 4, 4]], [[0, 0, 1, 1, 2, 2]]])
    assert torch.equal(
        heedful.attention(q, k, v, documents=again), check(q, k, v, documents=distinct)
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_combinations(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 2)
    q_len, k_len = (rng.choice([rng.randint(1, 20), rng.randint(100, 700)]) for _ in range(2))
    dim, v_dim = rng.choice([(16, 16), (64, 64), (80, 80), (128, 40)])
    names = rng.sample(list(OPTIONS), 3)
    tensors = inputs(backend, q_len, k_len, dim, v_dim, (kv_heads * group, kv_heads), batch)
    check(*tensors, **make_options(names, backend, batch, kv_heads * group, q_len, k_len))
