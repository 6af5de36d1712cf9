"""Hopper's kernel for latent keys, and the backward pass for many heads with `indices`."""

import pytest
import torch
from support import (
    assert_close,
    assert_ragged_close,
    assert_step_close,
    boundaries,
    check,
    check_cached,
    check_packed,
    compare_gradients,
    filled_cache,
    inputs,
)

import heedful
from heedful._spec.reference import reference

pytestmark = pytest.mark.parametrize("backend", ["hopper"], indirect=True)


def latent_cache(backend, lengths, dim=576, value_dim=512, heads=1, dtype=torch.bfloat16, **form):
    form |= {"value_dim": value_dim, "latent": True}
    return filled_cache(backend, lengths, 8192, dim, heads, dtype, **form)


def check_latent(q, cache, counts=None, **options):
    assert heedful.explain(q, cache, **options).kernel == "hopper_latent"
    return check_cached(q, cache, counts, **options)


def drawn(backend, *shape, stop):
    return backend.tensor(torch.randint(-1, stop, shape), torch.int32)


def near_a_centre(backend, *shape):
    is_near = backend.randn(*shape[:-1], 1) > -1
    return backend.randn(*shape) + 2 * backend.randn(shape[-1]) * is_near


def unrounded_keys(cache):
    """Kernels add the centre in float32, and `dequantize` rounds that sum."""
    table = cache._calls.contents.store.centres
    entries = table[:, :, torch.arange(cache.capacity).clamp(max=table.shape[2] - 1)]
    kept, found = table.clone(), []
    for stand_in in (0, torch.nan):
        table.fill_(stand_in)
        found.append(cache.dequantize()[0].float())
    table.copy_(kept)
    keys, dim = found[0], table.shape[3]
    keys[..., :dim] += entries.where(found[1][..., :dim].isnan(), 0)
    return keys


def check_chosen(q, cache, indices, **options):
    assert heedful.explain(q, cache, indices=indices, **options).kernel == "hopper_latent"
    out = heedful.cached_attention(q, cache, indices=indices, **options)
    for row, length in enumerate(cache.lengths.tolist()):
        own = q[row, None], *(x[row, None, :, :length] for x in cache.dequantize())
        options |= {"indices": indices[row, None], "causal": True}
        truths = (reference(*own, dtype=x, **options)[0] for x in (torch.float64, q.dtype))
        assert_close(out[row, None], *truths)


@pytest.mark.parametrize("heads", [16, 128])
def test_ragged_rows_in_pages(backend, heads):
    cache = latent_cache(backend, [1, 64, 0, 1500, 65, 333, 17, 700], page_size=64)
    check_latent(backend.randn(8, heads, 1, 576, dtype=torch.bfloat16), cache)


def test_one_long_row_is_split_among_all_processors(backend):
    cache = latent_cache(backend, [8000], page_size=64)
    check_latent(backend.randn(1, 16, 1, 576, dtype=torch.bfloat16), cache)


def test_speculative_blocks_with_options_and_narrower_keys(backend):
    cache = latent_cache(backend, [900, 5, 130], 232, 200, heads=2, dtype=torch.float16)
    options = {"sinks": backend.randn(40), "alibi": backend.randn(40).abs() / 50, "softcap": 3.0}
    q = backend.randn(3, 40, 15, 232)
    check_latent(q, cache, counts=[15, 2, 9], window=(300, 0), prefix=7, **options)


@pytest.mark.parametrize(("quant", "heads"), [("fp8", 16), ("int8", 128)])
def test_eight_bit_keys_with_a_centre(backend, quant, heads):
    form = {"value_dim": 512, "latent": True, "quant": quant, "page_size": 64}
    cache = backend.cache(4, 1, 1024, 576, dtype=torch.bfloat16, **form)
    cache.append(near_a_centre(backend, 4, 1, 1000, 576).bfloat16(), counts=[1000, 3, 0, 129])
    q, k = backend.randn(4, heads, 1, 576, dtype=torch.bfloat16), unrounded_keys(cache)
    assert heedful.explain(q, cache).kernel == "hopper_latent"
    out, lse = heedful.cached_attention(q, cache, return_lse=True)
    assert_ragged_close(out, q, k, k[..., :512], cache.lengths.tolist(), lse=lse)


@pytest.mark.parametrize("quant", ["fp8", "int8"])
@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_eight_bit_keys_of_any_size(backend, quant, size):
    form = {"value_dim": 512, "latent": True, "quant": quant, "page_size": 64}
    cache = backend.cache(4, 1, 1024, 576, dtype=torch.bfloat16, **form)
    k = (backend.randn(4, 1, 300, 576).float() * size).bfloat16()
    k[3, 0, 100, 7] = torch.inf
    cache.append(k)
    q = (backend.randn(4, 16, 1, 576).float() / size).bfloat16()
    out, lse = heedful.cached_attention(q, cache, return_lse=True)
    k = unrounded_keys(cache)[:3] / size
    assert_ragged_close(out[:3] / size, q[:3] * size, k, k[..., :512], [300] * 3, lse=lse[:3])
    assert out[3].isnan().all()


def test_narrower_eight_bit_keys_with_options_and_stale_slots(backend):
    cache = latent_cache(backend, [900, 5, 130], 232, 208, 2, torch.float16, quant="fp8")
    options = {"sinks": backend.randn(12), "alibi": backend.randn(12).abs() / 50, "softcap": 3.0}
    q = backend.randn(3, 12, 7, 232)
    check_latent(q, cache, counts=[7, 2, 5], window=(300, 0), prefix=7, **options)


def test_top_k_of_eight_bit_keys_some_of_which_are_exact(backend):
    form = {"value_dim": 512, "latent": True, "quant": "int8", "page_size": 16}
    cache = backend.cache(2, 1, 1024, 576, dtype=torch.bfloat16, **form)
    cache.append(near_a_centre(backend, 2, 1, 900, 576).bfloat16(), counts=[900, 400])
    q = backend.randn(2, 40, 2, 576, dtype=torch.bfloat16)
    check_chosen(q, cache, drawn(backend, 2, 1, 2, 300, stop=400))


def test_a_tree(backend):
    cache, q = latent_cache(backend, [130, 3], 288, 256), backend.randn(2, 16, 3, 288).bfloat16()
    tree = backend.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]).bool()
    out = heedful.cached_attention(q, cache, tree=tree)
    for row, length in enumerate([130, 3]):
        seen = torch.ones(3, length, dtype=torch.bool, device=q.device)
        seen[:, -3:] = tree[0]
        own = q[row, None], *(x[row, None, :, :length] for x in cache.dequantize())
        truths = (reference(*own, dtype=x, mask=seen)[0] for x in (torch.float64, q.dtype))
        assert_close(out[row, None], *truths)


def test_a_packed_step(backend):
    cache, counts = latent_cache(backend, [700, 40, 300], page_size=4), [1, 37, 0]
    q = backend.randn(40, 16, 576, dtype=torch.bfloat16)
    edges = boundaries(backend, counts)
    out, lse = heedful.varlen_cached_attention(q, cache, edges, 37, return_lse=True)
    assert_step_close(out, lse, q, cache, counts, [0, 1, 2])


def test_a_missing_page_spoils_its_row_alone(backend):
    pool, q = (backend.randn(*x, 576, dtype=torch.bfloat16) for x in ((8, 1, 64), (2, 16, 1)))
    table, lengths = backend.tensor([[0, 1, 2, -1], [4, 5, 6, 7]]), backend.tensor([190, 250])
    cache = heedful.KVCache.wrap(pool, pool[..., :512], lengths, table)
    expected = heedful.cached_attention(q, cache)
    table[1, 2] = 2**40
    out = heedful.cached_attention(q, cache)
    assert torch.equal(out[0], expected[0]) and out[1].isnan().all()


@pytest.mark.parametrize(("heads", "dim", "tokens"), [(128, 576, 150), (24, 512, 3)])
def test_top_k(backend, heads, dim, tokens):
    q, k, _ = inputs(backend, tokens, 400, dim, None, (heads, 1), 1, torch.bfloat16)
    indices = drawn(backend, 1, 1, tokens, 300, stop=400)
    indices[0, 0, 0] = -1
    assert heedful.explain(q, k, k[..., :512], indices=indices).kernel == "hopper_latent"
    expected = check(q, k, k[..., :512], indices=indices, causal=True)
    indices[0, 0, 1, 77] = 400
    out = heedful.attention(q, k, k[..., :512], indices=indices, causal=True, return_lse=True)[0]
    assert out[:, :, 1].isnan().all() and torch.equal(out[:, :, 2:], expected[:, :, 2:])


def test_top_k_in_pages_reads_only_what_is_chosen(backend):
    cache = latent_cache(backend, [900, 200], page_size=16)
    q = backend.randn(2, 64, 2, 576, dtype=torch.bfloat16)
    check_chosen(q, cache, drawn(backend, 2, 1, 2, 90, stop=50), index_block=4)


def test_packed_top_k(backend):
    q, k = backend.randn(60, 80, 576), backend.randn(300, 1, 576)
    edges = boundaries(backend, [30, 0, 25], 1), boundaries(backend, [120, 5, 170], 2)
    check_packed(q, k, k[..., :512], *edges, indices=drawn(backend, 60, 1, 200, stop=120))


@pytest.mark.parametrize("gain", [1, 30])
def test_latent_top_k_gradients(backend, gain):
    q, k, _ = inputs(backend, 20, 300, 576, None, (128, 1), 1, torch.bfloat16)

    def ours(q, k, _, **options):
        return heedful.attention(q, k, k[..., :512], return_lse=True, **options)

    def truth(q, k, _, **options):
        return reference(q, k, k[..., :512], **options)

    options = {"indices": drawn(backend, 1, 1, 20, 200, stop=300), "causal": True}
    compare_gradients(ours, truth, (q * gain, k, k[..., :512]), options, True, only="qk")
