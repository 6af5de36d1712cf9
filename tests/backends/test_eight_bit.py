"""precision="int8" and "fp8", judged by their error rule against float64."""

import functools
import math

import pytest
import torch
from support import (
    EVERYTHING,
    LAYOUTS,
    boundaries,
    check_eight_bit,
    inputs,
    make_options,
    packed_reference,
)

import heedful
from heedful._spec.eight_bit_error import BARS, relative_error
from heedful._spec.reference import reference

pytestmark = pytest.mark.parametrize("precision", BARS)


@pytest.fixture
def backend(backend):
    if backend.name not in ("torch", "triton", "hopper"):
        pytest.skip(f"{backend.name} has no 8-bit products")
    return backend


def packed(cu_q, cu_k):
    longest = [int(cu.diff().max()) for cu in (cu_q, cu_k)]
    return (
        lambda *qkv, **options: heedful.varlen_attention(*qkv, cu_q, cu_k, *longest, **options),
        lambda *qkv, **options: packed_reference(*qkv, cu_q, cu_k, **options),
    )


@pytest.mark.parametrize(
    ("dim", "v_dim", "offset"), [(64, 64, 0), (128, 128, 20), (256, 256, 0), (72, 40, 20)]
)
def test_random_inputs_meet_the_bar(backend, precision, dim, v_dim, offset):
    q, k, v = inputs(backend, 60, 300, dim, v_dim, heads=(1, 1), batch=1)
    error = check_eight_bit(q, k + offset, v, precision)
    assert BARS[precision] / 4 < error <= BARS[precision], "or nothing was rounded"


def test_the_torch_back_end_predicts_the_kernels(backend, precision):
    """The two differ only where a number lies next to the middle between two codes."""
    if backend.name == "torch":
        pytest.skip("it is the yardstick")
    q, k, v = inputs(backend, 40, 200, heads=(2, 1), batch=1)
    k[..., :3] *= 30
    v[:, :, 70] *= 100
    attend = functools.partial(heedful.attention, q / 8, k + 5, v, causal=True)
    with heedful.use_backend("torch"):
        expected, exact = attend(precision=precision), attend()
    gap = relative_error(attend(precision=precision), expected)
    assert gap < relative_error(expected, exact) / 3


@pytest.mark.parametrize(
    "names",
    [["causal"], ["window"], ["key-mask"], ["mask"], ["negative-scale", "sinks"], EVERYTHING],
    ids="+".join,
)
def test_options(backend, precision, names):
    q, k, v = inputs(backend, 70, 150, heads=(2, 1))
    check_eight_bit(q, k, v, precision, **make_options(names, backend, 2, 2, 70, 150))


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 1), (1, 129), (65, 17), (3, 0), (0, 3)])
def test_any_length(backend, precision, q_len, k_len):
    check_eight_bit(*inputs(backend, q_len, k_len, heads=(2, 1), batch=1), precision, causal=True)


def test_a_plan_serves_other_lengths(backend, precision):
    for q_len, k_len in ((20, 70), (31, 127)):
        check_eight_bit(*inputs(backend, q_len, k_len, heads=(1, 1), batch=1), precision)


@pytest.mark.parametrize("layout", ["tokens-first", "dims-first", "odd-offset"])
def test_any_strides(backend, precision, layout):
    if backend.name == "hopper" and layout != "tokens-first":
        pytest.skip("it leaves this layout to triton")
    check_eight_bit(
        *map(LAYOUTS[layout], inputs(backend, 20, 40, heads=(2, 2), batch=1)), precision
    )


@pytest.mark.parametrize("names", [["causal"], ["key-mask", "softcap"]], ids="+".join)
def test_packed_sequences_each_have_their_own_centre(backend, precision, names):
    cu_q, cu_k = boundaries(backend, [70, 0, 5, 33], 2), boundaries(backend, [131, 9, 0, 33], 3)
    q, k, v = (backend.randn(n, heads, 64) for n, heads in ((115, 2), (180, 1), (180, 1)))
    k[3:134] += 20
    options = make_options(names, backend, 4, 2, 70, 131)
    assert check_eight_bit(q, k, v, precision, *packed(cu_q, cu_k), **options) <= BARS[precision]


def test_bad_boundaries_on_a_device_spoil_only_their_sequences(backend, precision, monkeypatch):
    monkeypatch.setattr("heedful._ops.value_checks.is_readable", lambda x: False)
    q, k, v = (backend.randn(60, 1, 64) for _ in range(3))
    cu_q, cu_k = (backend.tensor([0, 20, x, 60], torch.int32) for x in (40, 9000))
    out = heedful.varlen_attention(q, k, v, cu_q, cu_k, 20, 20, precision=precision)
    truth = packed_reference(q, k, v, cu_q, cu_q)[0]
    assert relative_error(out[:20], truth[:20]) <= BARS[precision]
    assert out[20:].isnan().all()


def test_parts_merge_by_their_lse(backend, precision):
    q, k, v = inputs(backend, 30, 200, heads=(1, 1), batch=1)
    k += 20
    attend = functools.partial(heedful.attention, q, precision=precision, return_lse=True)
    outs, lses = zip(*map(attend, k.split(100, 2), v.split(100, 2)), strict=True)
    assert relative_error(heedful.merge(outs, lses)[0], reference(q, k, v)[0]) <= BARS[precision]


def test_many_small_weights_add_up_beside_a_large_one(backend, precision):
    """Each is far below what e4m3 can hold beside the first key's, and together they are half."""
    keys = 2**11 if backend.interpreted else 2**17
    q, k, v = inputs(backend, 2, keys, 32, heads=(1, 1), batch=1)
    bias = backend.tensor(torch.zeros(keys))
    bias[0], v[:, :, 0] = math.log(keys), 0
    assert check_eight_bit(q / 4, k, v + 2, precision, mask=bias) <= BARS[precision]


def test_equal_weights_add_up_over_many_keys(backend, precision):
    """One sum in the fp8 units would stop growing after a few thousand of these values."""
    keys = 2**10 if backend.interpreted else 2**17
    q, k, v = inputs(backend, 2, keys, heads=(1, 1), batch=1)
    out = heedful.attention(q * 0, k, v + 3, precision=precision)
    assert relative_error(out, reference(q * 0, k, v + 3)[0]) <= 0.005


def test_values_of_any_size(backend, precision):
    """Blocks and single tokens differ by nearly the dtype's whole range."""
    q, k, v = inputs(backend, 600, 600, 128, heads=(1, 1), batch=1, dtype=backend.half)
    large = torch.finfo(v.dtype).max ** 0.75
    v[:, :, :128] /= large
    v[:, :, 128:200] = 0
    v[:, :, 400] *= large
    out = heedful.attention(q, k, v, causal=True, precision=precision)
    truth = reference(q, k, v, causal=True)[0]
    for rows in (slice(0, 200), slice(200, 400), slice(400, 600)):
        assert relative_error(out[:, :, rows], truth[:, :, rows]) <= 1.25 * BARS[precision]


def test_irregular_blocks_lie_between_plain_ones(backend, precision):
    """The scores also climb and fall by far more than a weight can hold."""
    q, k, v = inputs(backend, 20, 1100, 128, heads=(1, 1), batch=1, dtype=backend.half)
    q[..., :64] += 1
    k[:, :, 640:896, :64] += 3
    k[:, :, 300] *= 9
    v[:, :, 700] *= 500
    check_eight_bit(q, k, v, precision)


@pytest.mark.parametrize("kind", ["full", "window", "padding"])
def test_more_tiles_than_processors(backend, precision, kind):
    if backend.device == "cpu":
        pytest.skip("it needs a GPU")
    q, k, v = inputs(backend, 900, 1100, 128, heads=(16, 4), dtype=backend.half)
    real = backend.tensor(torch.arange(1100) < torch.tensor([1000, 300]).view(2, 1, 1, 1))
    options = {"full": {}, "window": {"window": (300, 0)}, "padding": {"mask": real}}
    check_eight_bit(q, k, v, precision, **options[kind])


@pytest.mark.parametrize(
    ("dim", "form"),
    [
        (128, {"quant": "int8", "page_size": 16}),
        (256, {"quant": "fp8"}),
        (24, {"quant": None, "page_size": 64}),
    ],
    ids=["int8-pages", "fp8", "plain-pages"],
)
def test_a_cache_feeds_the_products(backend, precision, dim, form):
    q, k, v = inputs(backend, 70, 400, dim)
    cache = backend.cache(2, 2, 512, dim, dtype=q.dtype, **form)
    attend = functools.partial(heedful.cached_attention, q, cache, precision=precision)
    if backend.name == "triton":
        with pytest.raises(heedful.UnsupportedError, match="KVCache"):
            attend()
        return
    cache.append(k + 5, v * math.nan)
    cache.reset()  # stale entries must not leak
    cache.append(k[:, :, :260] + 5, v[:, :, :260], counts=[260, 31])
    out, lse = attend(k[:, :, -70:] + 5, v[:, :, -70:], return_lse=True)
    for row, length in enumerate((330, 101)):
        held = (x[row : row + 1, :, :length] for x in cache.dequantize())
        truth, true_lse = reference(q[row : row + 1], *held, causal=True)
        assert BARS[precision] / 4 < relative_error(out[row], truth[0]) <= BARS[precision]
        torch.testing.assert_close(lse[row].double(), true_lse[0], atol=0.05, rtol=0)


def filled_cache(backend, k, v, quant):
    if backend.name == "triton":
        pytest.skip("it reads no cache with 8-bit products")
    cache = backend.cache(2, 2, 512, 128, dtype=k.dtype, quant=quant, page_size=16)
    cache.append(k, v)
    return cache, [x[:, :, : k.shape[2]] for x in cache.dequantize()]


def test_a_caches_own_codes_are_not_rounded_again(backend, precision):
    """These queries have exact codes, and each sees one key, so that its weight has one too."""
    q, k, v = inputs(backend, 300, 300, 128)
    k[:, :, :200] += 1.5  # the first are kept whole, the next less their centre, the last with none
    cache, held = filled_cache(backend, k, v, precision)
    options = {"causal": True, "window": (0, 0)}
    out, lse = heedful.cached_attention(
        q.sign(), cache, precision=precision, return_lse=True, **options
    )
    truth, true_lse = reference(q.sign(), *held, **options)
    assert relative_error(out, truth) < 1e-3
    torch.testing.assert_close(lse.double(), true_lse, atol=3e-3, rtol=0)


def test_many_queries_repay_rounding_a_cache_again(backend, precision):
    q, k, v = inputs(backend, 300, 400, 128, heads=(16, 2))
    cache, held = filled_cache(backend, k + 20, v, precision)
    out = heedful.cached_attention(q, cache, precision=precision)
    assert relative_error(out, reference(q, *held, causal=True)[0]) <= BARS[precision]


@pytest.mark.parametrize("names", [["causal"], ["causal", "softcap", "sinks"]], ids="+".join)
def test_a_caches_own_codes_take_outliers_and_nan(backend, precision, names):
    q, k, v = inputs(backend, 300, 300, 128)
    k += 20
    k[:, :, 0] *= -1
    v[:, :, 150] *= 3000
    q[0, 0, 7, 1] = k[0, 1, 9, 2] = k[1, 0, 290, 3] = math.nan
    cache, held = filled_cache(backend, k, v, precision)

    def ours(q, k, v, **options):
        return heedful.cached_attention(q, cache, **options)

    check_eight_bit(q, *held, precision, ours, **make_options(names, backend, 2, 4, 300, 300))


def test_a_bad_page_spoils_only_its_row(backend, precision, monkeypatch):
    if backend.name == "triton":
        pytest.skip("it reads no cache with 8-bit products")
    monkeypatch.setattr("heedful._ops.value_checks.is_readable", lambda x: False)
    q, k, v = inputs(backend, 20, 64, heads=(2, 1), batch=3)
    table = backend.tensor([[2, 0], [1, 99], [-1, 1]], torch.int32)
    cache = heedful.KVCache.wrap(k, v, backend.tensor([100] * 3, torch.int32), table)
    out = heedful.cached_attention(q, cache, precision=precision)
    held = (torch.cat([x[2:], x[:1]], 2)[:, :, :100] for x in (k, v))
    assert relative_error(out[:1], reference(q[:1], *held, causal=True)[0]) <= BARS[precision]
    assert out[1:].isnan().all()


@pytest.mark.parametrize("side", range(3), ids="qkv".__getitem__)
def test_an_outlying_token_leaves_the_other_rows_alone(backend, precision, side):
    tensors = inputs(backend, 100, 100, heads=(1, 1), batch=1)
    tensors[side][:, :, 90] *= 3000
    out = heedful.attention(*tensors, causal=True, precision=precision)
    truth = reference(*tensors, causal=True)[0]
    assert out.isfinite().all()
    assert relative_error(out[:, :, :90], truth[:, :, :90]) <= BARS[precision]


def test_an_outlying_channel_costs_little(backend, precision):
    q, k, v = inputs(backend, 60, 200, heads=(1, 1), batch=1)
    q[..., 5] /= 50
    k[..., 5] *= 50
    assert check_eight_bit(q, k, v, precision) <= 1.25 * BARS[precision]


def test_padding_has_no_effect(backend, precision):
    q, k, v = inputs(backend, 20, 200, heads=(1, 1), batch=1)
    real = backend.tensor(torch.arange(200) < 40)
    before = heedful.attention(q, k, v, mask=real, precision=precision)
    k[:, :, 40:], v[:, :, 40:] = math.nan, 1e4
    after = heedful.attention(q, k, v, mask=real, precision=precision)
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", ["zero", "tiny", "largest"])
def test_finite_inputs_give_finite_outputs(backend, precision, size):
    limits = torch.finfo(torch.float16)
    factor = {"zero": 0, "tiny": limits.tiny / 64, "largest": limits.max}[size]
    q, k, v = (x.sign() * factor for x in inputs(backend, 20, 70, heads=(1, 1), batch=1))
    out, lse = heedful.attention(q, k, v.abs(), precision=precision, return_lse=True)
    assert lse.isfinite().all()
    assert relative_error(out, v.abs()[:, :, :20]) <= 0.05


@pytest.mark.parametrize("side", range(3), ids="qkv".__getitem__)
def test_a_nan_stays_a_nan(backend, precision, side):
    tensors = inputs(backend, 40, 40, heads=(2, 2), batch=1)
    tensors[side][0, 0, 30, 3] = math.nan
    check_eight_bit(*tensors, precision, causal=side < 2)


def test_what_is_not_served_is_refused_by_name(precision):
    x, tokens = torch.randn(1, 2, 8, 64), torch.randn(8, 2, 64)
    attend = functools.partial(heedful.attention, precision=precision)
    cache = heedful.KVCache(1, 2, 16, 64, dtype=x.dtype, device="cpu", quant="int8")
    calls = {
        "gradients": lambda: attend(x.clone().requires_grad_(), x, x),
        "neither gradients": lambda: torch.func.grad(lambda q: attend(q, x, x).sum())(x),
        "has neither gradients": lambda: torch.func.jvp(lambda q: attend(q, x, x), (x,), (x,)),
        "dropout": lambda: attend(x, x, x, dropout=0.1),
        "float64": lambda: attend(*[x.double()] * 3),
        "indices": lambda: attend(x, x, x, indices=torch.zeros(1, 1, 8, 2, dtype=torch.int32)),
        "counts": lambda: heedful.cached_attention(x, cache, x, x, counts=[3], precision=precision),
        "varlen_cached_attention": lambda: heedful.varlen_cached_attention(
            tokens, cache, [0, 8], 8, tokens, tokens, precision=precision
        ),
    }
    for name, call in calls.items():
        with pytest.raises(heedful.UnsupportedError, match=name) as refusal:
            call()
        assert f"precision={precision!r}" in str(refusal.value)
    assert cache.lengths.tolist() == [0]


@pytest.mark.integration
def test_compiled_calls_round_too_and_refuse_gradients(precision):
    x = torch.randn(1, 2, 40, 64)
    attend = functools.partial(heedful.attention, k=x, v=x, precision=precision)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), attend(x))
    assert torch.equal(torch.vmap(attend)(x[None])[0], attend(x))
    with pytest.raises(Exception, match="neither gradients"):
        compiled(x.clone().requires_grad_())
