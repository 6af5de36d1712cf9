"""Keys whose front is the value, on every back end."""

import pytest
import torch
from conftest import skip_if_refused
from support import assert_ragged_close, check, check_cached, compare_gradients

import heedful
from heedful._spec.reference import reference


def latent_cache(backend, batch, dim, value_dim, **form):
    with skip_if_refused():
        form |= {"dtype": torch.float16, "value_dim": value_dim, "latent": True}
        return backend.cache(batch, 1, 160, dim, **form)


@pytest.mark.parametrize(
    ("dim", "value_dim", "heads", "form"),
    [(576, 512, 16, {}), (576, 512, 128, {"quant": "fp8", "page_size": 16}),
     (40, 32, 1, {"quant": "int8"}), (96, 64, 5, {"quant": "int4", "page_size": 4}),
     (64, 64, 4, {}), (21, 13, 2, {})],
)  # fmt: skip
def test_a_latent_cache(backend, dim, value_dim, heads, form):
    cache, k = latent_cache(backend, 2, dim, value_dim, **form), backend.randn(2, 1, 150, dim) + 1
    q = backend.randn(2, heads, 2, dim)
    with skip_if_refused():
        cache.append(k[:, :, :148], counts=[148, 3])
        heedful.cached_attention(q, cache, k[:, :, 148:])
    keys, values = cache.dequantize()
    assert torch.equal(values, keys[..., :value_dim])
    assert torch.equal(keys[0, :, :150, value_dim:], k[0, ..., value_dim:])
    slack = 0.5 if "quant" in form else 0
    torch.testing.assert_close(keys[0, :, :150], k[0], atol=slack, rtol=0)
    check_cached(q, cache, sinks=backend.randn(heads))


def test_it_holds_one_vector_for_each_token():
    assert heedful.KVCache(2, 1, 10, 576, value_dim=512, latent=True).nbytes == 2 * 10 * 576 * 4


def test_a_packed_step_into_the_callers_pool(backend):
    pool, table = backend.randn(6, 1, 16, 48), backend.tensor([[5, 0, 2], [1, 3, -1]])
    cache = heedful.KVCache.wrap(pool, pool[..., :32], backend.tensor([30, 0]), table)
    q, k = backend.randn(8, 4, 48), backend.randn(8, 1, 48)
    with skip_if_refused():
        out = heedful.varlen_cached_attention(q, cache, [0, 4, 8], 4, k)
    assert torch.equal(pool[1, 0, :4], k[4:, 0]) and torch.equal(pool[2, 0, :2], k[2:4, 0])
    by_row = (x.unflatten(0, (2, 4)).transpose(1, 2) for x in (out, q))
    assert_ragged_close(*by_row, *cache.dequantize(), [34, 4], causal=True)


@pytest.mark.parametrize("chosen", [None, 20])
def test_a_value_that_is_a_view_of_the_key(backend, chosen):
    q, k = backend.randn(1, 4, 3, 576), backend.randn(1, 1, 70, 576)
    options = {"causal": True}
    if chosen:
        options["indices"] = backend.tensor(torch.randint(-1, 70, (1, 1, 3, chosen)))
    with skip_if_refused():
        check(q, k, k[..., :512], **options)

    def ours(q, k, _, **options):
        return heedful.attention(q, k, k[..., :512], return_lse=True, **options)

    def truth(q, k, _, **options):
        return reference(q, k, k[..., :512], **options)

    compare_gradients(ours, truth, (q, k, k[..., :512]), options, only="qk")


def test_a_value_of_the_same_strides_is_not_taken_for_a_view(backend):
    q, (k, other) = backend.randn(1, 2, 2, 320), backend.randn(2, 1, 1, 40, 320)
    with skip_if_refused():
        for v in (k, other, k):
            check(q, k, v[..., :256])


def test_bad_input():
    cache, k = heedful.KVCache(1, 1, 8, 24, value_dim=16, latent=True), torch.randn(1, 1, 2, 24)
    with pytest.raises(ValueError, match="v: expected None"):
        cache.append(k, k[..., :16])
    with pytest.raises(ValueError, match="k: expected head dim 24"):
        cache.append(torch.randn(1, 1, 2, 32))
    with pytest.raises(ValueError, match="value_dim: expected at most"):
        heedful.KVCache(1, 1, 8, 24, value_dim=32, latent=True)


def test_a_cache_made_in_compiled_code_can_leave_it():
    def prefill(k):
        cache = heedful.KVCache(1, 1, 8, 48, value_dim=32, latent=True)
        cache.append(k)
        return cache

    k = torch.randn(1, 1, 8, 48)
    cache = torch.compile(prefill, backend="aot_eager", fullgraph=True)(k)
    assert torch.equal(cache.dequantize()[0], k)
