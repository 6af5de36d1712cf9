"""The contract for gradients on every back end: each option, shape and layout, against float64."""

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
    assert_gradients_close,
    blocky_mask,
    boundaries,
    check_gradients,
    deterministic,
    inputs,
    make_options,
)

import heedful
from heedful._spec.reference import reference

COMBINATIONS = [pytest.param([name], id=name) for name in OPTIONS]
COMBINATIONS.append(pytest.param(EVERYTHING, id="everything"))


@pytest.fixture
def both_ways(backend):
    """`hopper` has other kernels for deterministic mode."""

    def check(*arguments, **options):
        if backend.name == "hopper":
            with deterministic():
                check_gradients(*arguments, **options)
        return check_gradients(*arguments, **options)

    return check


@pytest.mark.parametrize("names", COMBINATIONS)
def test_options(backend, both_ways, names):
    # Triton's interpreter is slow, and its tiles are small.
    for q_len, k_len in [(140, 170)] if backend.interpreted else [(400, 400), (70, 333), (290, 45)]:
        options = make_options(names, backend, 2, 2, q_len, k_len)
        both_ways(*inputs(backend, q_len, k_len, heads=(2, 1)), with_lse=True, **options)


@pytest.mark.parametrize("names", [["plain"], ["causal"], EVERYTHING], ids="+".join)
def test_packed_sequences(backend, both_ways, names):
    q_lengths, k_lengths = [130, 0, 1, 70, 20], [130, 40, 150, 33, 0]
    q = backend.randn(sum(q_lengths) + 8, 2, 64)
    k, v = backend.randn(2, sum(k_lengths) + 3, 1, 64)
    cu = boundaries(backend, q_lengths, 3), boundaries(backend, k_lengths)
    both_ways(q, k, v, cu, with_lse=True, **make_options(names, backend, 5, 2, 130, 150))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(5, 3), (32, 32), (96, 8), (64, 128), (128, 72), (192, 128), (256, 256), (512, 512)],
)
def test_dtypes_and_head_dims(backend, both_ways, dtype, dim, v_dim):
    with skip_if_refused():
        both_ways(*inputs(backend, 70, 100, dim, v_dim, (1, 1), 1, dtype), causal=True)


@pytest.mark.parametrize("dim", [128, 256])
def test_options_at_wide_heads(backend, both_ways, dim):
    q_len, k_len = (60, 70) if backend.interpreted else (272, 400)
    options = make_options(EVERYTHING, backend, 2, 2, q_len, k_len)
    both_ways(*inputs(backend, q_len, k_len, dim, heads=(2, 1), dtype=backend.half), **options)


@pytest.mark.parametrize("heads", [(3, 1), (8, 2), (12, 3)], ids=str)
def test_head_groups(backend, both_ways, heads):
    both_ways(*inputs(backend, 33, 60, heads=heads, batch=1), causal=True)
    both_ways(*inputs(backend, 3, 200, heads=heads, batch=1))


def test_lengths_around_tile_sizes(backend, both_ways):
    for q_len, k_len in [(1, 1), (1, 129), (65, 1), (63, 64), (64, 65), (128, 128), (129, 127)]:
        for causal in (False, True):
            both_ways(*inputs(backend, q_len, k_len, heads=(1, 1), batch=1), causal=causal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_inputs_and_of_the_gradient(backend, layout):
    plain = inputs(backend, 40, 50, heads=(2, 2))
    d_out = LAYOUTS[layout](torch.randn_like(plain[0]))
    out = heedful.attention(*(x.requires_grad_() for x in plain))
    found = [torch.autograd.grad(out, plain, x, True) for x in (d_out, d_out.clone().contiguous())]
    torch.testing.assert_close(*found)
    with skip_if_refused():
        check_gradients(*map(LAYOUTS[layout], plain), causal=True)


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_broadcast_masks(backend, layout):
    mask = additive(blocky_mask(backend, 2, 2, 70, 140))
    q, k, v = inputs(backend, 70, 140, heads=(2, 1), dtype=backend.finest)
    # Without these, a mask that is the same for every key would have no gradient.
    check_gradients(q, k, v, with_lse=True, mask=MASK_LAYOUTS[layout](mask), sinks=backend.randn(2))


@pytest.mark.parametrize(
    ("batch", "heads", "shared"),
    [(11, 3, (1, 3)), (3, 5, (3, 1)), (2, 7, ()), (1100, 3, (1, 3)), (2, 700, ())],
    ids=str,
)
def test_a_bias_shared_by_many_windows(backend, batch, heads, shared):
    if backend.interpreted and batch * heads > 100:
        pytest.skip("the interpreter has one processor, which the smaller cases fill")
    tensors = inputs(backend, 9, 9, 32, heads=(heads, heads), batch=batch)
    check_gradients(*tensors, mask=backend.randn(*shared, 9, 9))


@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv", "qk", "mask", "sinks"])
def test_only_what_is_asked_for(backend, wanted):
    q, k, v = inputs(backend, 50, 60, heads=(2, 1), batch=1)
    options, d_out = {"mask": backend.randn(50, 60), "sinks": backend.randn(2)}, torch.randn_like(q)
    given = {"q": q, "k": k, "v": v} | options
    leaves = {
        x: given[x].clone().requires_grad_() for x in ([wanted] if wanted in given else wanted)
    }
    heedful.attention(**given | leaves).backward(d_out)
    found = {name: x.grad for name, x in leaves.items()}
    assert_gradients_close(found, reference, (q, k, v), options, (d_out, None))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_many_blocks_of_rows(backend, dtype):
    tensors = inputs(backend, 1300, 1300, 128, heads=(2, 1), batch=1, dtype=dtype)
    for names in (["causal"], ["documents"], ["window", "bias"]):
        check_gradients(*tensors, **make_options(names, backend, 1, 2, 1300, 1300))


def test_gradient_of_lse_alone(backend):
    q, k, v = (x.requires_grad_() for x in inputs(backend, 20, 30, heads=(1, 1)))
    heedful.attention(q, k, v, return_lse=True)[1].sum().backward()
    expected = heedful.attention_weights(q.float(), k.float()) @ k.float() / 8
    torch.testing.assert_close(q.grad.float(), expected, atol=1e-3, rtol=0)
    assert not v.grad.any()


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_inputs(backend, batch, q_len, k_len):
    options = make_options(EVERYTHING, backend, batch, 4, q_len, k_len)
    found = check_gradients(*inputs(backend, q_len, k_len, batch=batch), **options)
    assert not any(x.any() for x in found.values())


def test_nothing_past_a_packed_sequence_is_read(backend):
    cu = boundaries(backend, [70, 30, 50], 10)

    def gradients(*tensors):
        leaves = [x.clone().requires_grad_() for x in tensors[:3]]
        out = heedful.varlen_attention(*leaves, cu, cu, 70, 70)
        return torch.stack(torch.autograd.grad(out, leaves, tensors[3]))

    tensors = backend.randn(4, 170, 1, 64)
    clean = gradients(*tensors)
    tensors[:, :10] = tensors[:, 80:110] = tensors[:, 160:] = torch.nan
    dirty = gradients(*tensors)
    assert dirty[:, 80:110].isnan().all()
    dirty[:, 80:110] = clean[:, 80:110]
    assert torch.equal(dirty, clean)


@pytest.mark.parametrize("exact", [False, True])
def test_a_row_without_keys_has_no_gradient_beside_nan(backend, exact):
    q, k, v = inputs(backend, 9, 4)
    out = heedful.attention(q.requires_grad_(), k.requires_grad_(), v.fill_(torch.nan), causal=True)
    with deterministic(exact):
        out.sum().backward()
    assert not q.grad[:, :, :5].any()
    assert q.grad[:, :, 5:].isnan().all()


# 9,984 is 10,000 in bfloat16. Sums of its square are exact, in whichever order the interpreter's
# BLAS takes them: at this size, one rounding that differs between the passes decides a weight.
@pytest.mark.parametrize("size", [30.0, 3000.0, 9984.0])
def test_large_scores_keep_their_weights(backend, size):
    q, _, v = inputs(backend, 100, 50, heads=(1, 1), batch=1, dtype=backend.half)
    # Each query meets two copies of itself, so the logarithm of 2 must survive beside its score.
    q = q[:, :, :25].sign() * size
    k, d_out = q.repeat(1, 1, 2, 1), torch.randn_like(q)
    heedful.attention(q, k, v.requires_grad_(), scale=0.3).backward(d_out)
    torch.testing.assert_close(v.grad, d_out.repeat(1, 1, 2, 1) / 2)


@pytest.mark.parametrize("seed", range(8))
def test_random_combinations(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 2)
    longest = 130 if backend.interpreted else 700
    q_len, k_len = (rng.choice([rng.randint(1, 20), rng.randint(60, longest)]) for _ in range(2))
    dim, v_dim = rng.choice([(16, 16), (64, 64), (80, 80), (128, 40)])
    options = make_options(
        rng.sample(list(OPTIONS), 3), backend, batch, kv_heads * group, q_len, k_len
    )
    tensors = inputs(backend, q_len, k_len, dim, v_dim, (kv_heads * group, kv_heads), batch)
    check_gradients(*tensors, with_lse=rng.random() < 0.5, **options)
