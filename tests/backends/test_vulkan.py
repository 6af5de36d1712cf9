"""What the contracts leave out: adapters, refusals, both storages, and the three modes."""

import copy
import itertools
import math
import threading

import pytest
import torch
from compat_cases import DIALOGUES, assert_matches_formula
from conftest import BACKENDS
from support import (
    EVERYTHING,
    assert_close,
    assert_lse_close,
    assert_ragged_close,
    check,
    check_cached,
    filled_cache,
    inputs,
    make_options,
    run_python,
)

import heedful
import heedful.vulkan
from heedful import KVCache, UnsupportedError
from heedful._backends.vulkan import adapters, configs
from heedful._backends.vulkan.attention import Attention
from heedful._backends.vulkan.rows import own_layout
from heedful._backends.vulkan.shaders import COMBINATIONS, STORAGES, Layouts
from heedful._dispatch import scope
from heedful._spec.options import Variant
from heedful._spec.reference import reference
from heedful.compat import executorch, fbgemm

HOST = BACKENDS["vulkan"]
Q = torch.ones(1, 1, 1, 8)

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.fixture(params=STORAGES)
def storage(request, vulkan):
    with heedful.vulkan.use(storage=request.param):
        yield request.param


def check_weights(weights, q, k, **options):
    identity = torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)
    truth, plain = (reference(q, k, identity, dtype=x, **options) for x in (torch.float64, q.dtype))
    assert weights.dtype == q.dtype
    assert_close(weights, truth[0], plain[0])
    return truth[1]


def test_adapters_are_chosen_by_index_kind_or_name(vulkan, monkeypatch):
    own = vulkan.adapter
    assert own in heedful.vulkan.adapters()
    for wanted in (own, own.index, str(own.index), own.name[:4].upper()):
        with heedful.vulkan.use(wanted):
            assert KVCache(1, 1, 4, 8, device="vulkan").device == torch.device("vulkan", own.index)
    for arguments, message in [
        ({"adapter": "no such GPU"}, "adapter: expected one of 0: "),
        ({"adapter": 1.0}, "adapter: expected an adapter"),
        ({"storage": "image"}, "storage: expected 'buffer' or 'texture'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message), heedful.vulkan.use(**arguments):
            pass
    with pytest.raises(ValueError, match="device: expected one of"):
        KVCache(1, 1, 4, 8, device="vulkan:99")
    monkeypatch.setattr(adapters.chosen, "adapter", None)
    monkeypatch.setenv("HEEDFUL_VULKAN_ADAPTER", own.kind)
    assert heedful.explain(Q, Q, Q).backend == "vulkan"


def test_a_software_adapter_is_never_picked(monkeypatch):
    def offer(*kinds):
        found = tuple(adapters.Adapter(n, kind, kind, "", None) for n, kind in enumerate(kinds))
        monkeypatch.setattr(adapters, "find_adapters", lambda: found)

    monkeypatch.setattr(adapters.chosen, "adapter", None)
    monkeypatch.delenv("HEEDFUL_VULKAN_ADAPTER", raising=False)
    offer("software", "integrated", "discrete")
    assert adapters.current_adapter().kind == "discrete"
    offer("software")
    for call in (lambda: heedful.attention(Q, Q, Q), lambda: KVCache(1, 1, 4, 8, device="vulkan")):
        with pytest.raises(UnsupportedError, match="only a software adapter"):
            call()


@pytest.mark.integration
def test_without_wgpu_or_a_driver_the_error_says_what_to_install():
    result = run_python(
        "import sys, heedful.vulkan\n"
        "from heedful._backends.vulkan import find_adapters\n"
        "assert 'wgpu' not in sys.modules\n"
        "sys.modules['wgpu'] = None\n"
        "print(find_adapters.__wrapped__())\n"
        "del sys.modules['wgpu']\n"
        "heedful.KVCache(1, 1, 4, 8, device='vulkan')",
        VK_ICD_FILENAMES="none.json",
        VK_DRIVER_FILES="none.json",
    )
    assert "pip install 'heedful[vulkan]'" in result.stdout
    assert "UnsupportedError: back end vulkan finds no Vulkan driver: install" in result.stderr


def test_it_serves_only_when_forced_or_holding_the_cache():
    cache = filled_cache(HOST, [3], 8)
    q, k, v = inputs(HOST, 1, 1, batch=1)
    scope._chosen.set(scope.Choices())  # the fixture puts back what it found
    assert "only when forced" in heedful.explain(q, k, v).reasons["vulkan"]
    assert heedful.explain(q, cache).backend == "vulkan"
    check_cached(q, cache)
    with heedful.use_backend("torch"):
        for call in (lambda: heedful.cached_attention(q, cache, k, v), lambda: cache.append(k, v)):
            with pytest.raises(UnsupportedError, match=r"torch cannot read .*; vulkan can serve"):
                call()
    assert cache.lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: heedful.attention(Q.clone().requires_grad_(), Q, Q), "inference only.*no_grad"),
        (lambda: heedful.explain(Q, Q, Q.clone().requires_grad_()), "inference only"),
        (lambda: heedful.vulkan.attention_weights(Q.clone().requires_grad_(), Q), "inference only"),
        (lambda: heedful.attention(Q, Q, Q, dropout=0.1), "no dropout"),
        (lambda: heedful.attention(*[Q.double()] * 3), "not torch.float64"),
        (lambda: heedful.attention(*[Q.repeat(1, 1, 1, 65)] * 3), "head dims up to 512"),
        (lambda: heedful.attention(*[Q.to("meta")] * 3), "takes CPU tensors"),
        (lambda: heedful.attention(Q, Q, Q, softcap=1e300), "float32's range"),
        (lambda: fbgemm.gqa_attn_splitk(Q, Q, Q, torch.tensor([0]), 1.0, 1), "parts of a split"),
        (lambda: KVCache(1, 1, 4, 8, device="vulkan", page_size=2), "no pages"),
        (lambda: KVCache(1, 1, 4, 8, device="vulkan", dtype=torch.float64), "not torch.float64"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(UnsupportedError, match=message):
        call()


def test_bad_uses_of_a_cache():
    with pytest.raises(ValueError, match="storage: expected device='vulkan'"):
        KVCache(1, 1, 4, 8, storage="texture")
    with pytest.raises(ValueError, match="k: expected a tensor or a cache on Vulkan"):
        heedful.vulkan.attention_weights(Q, KVCache(1, 1, 4, 8))
    cache = KVCache(1, 1, 4, 8, device="vulkan")
    with pytest.raises(UnsupportedError, match="cannot be traced, exported or vmapped"):
        torch.vmap(lambda q: heedful.cached_attention(q, cache))(Q[None])
    cache.lengths.fill_(5)
    with pytest.raises(ValueError, match=r"the cache's lengths.* found 5"):
        heedful.cached_attention(Q, cache)


def test_the_cache_follows_the_storage_of_the_inputs_unless_told(storage):
    assert f"storage='{storage}'" in repr(KVCache(1, 1, 4, 8, device="vulkan"))
    for own in STORAGES:
        cache = filled_cache(HOST, [70, 3], 70, 8, dtype=torch.float32, storage=own)
        assert f"storage='{own}'" in repr(cache)
        check_cached(torch.randn(2, 4, 1, 8), cache)


def test_every_combination_compiles(vulkan):
    """As far as the driver's own form. Running each would take minutes on lavapipe."""
    pipelines = set()
    for inputs_storage, cache_storage, name, quant in COMBINATIONS:
        dtype = getattr(torch, name)
        cache = KVCache(
            1, 1, 4, 8, dtype=dtype, device="vulkan", quant=quant, storage=cache_storage
        )
        layouts = Layouts(own_layout(inputs_storage, dtype, 8, None), *cache._calls.pool.layouts)
        for config in (
            *(configs.heuristic(x, layouts, vulkan) for x in (1, 64)),
            configs.Weights(),
        ):
            pipelines.add(Attention(vulkan, layouts, config, Variant(), 1.0)._pipeline)
    assert len(pipelines) == 3 * len(COMBINATIONS)


@pytest.mark.parametrize(
    ("dtype", "quant"),
    [(torch.float16, ("int8", "int4")), (torch.float32, ("int4", "fp8"))],
    ids=str,
)
def test_quantized_textures(dtype, quant):
    cache = filled_cache(HOST, [150, 9], 150, 40, dtype=dtype, quant=quant, storage="texture")
    check_cached(HOST.randn(2, 4, 1, 40, dtype=dtype), cache)


@pytest.mark.parametrize(("dim", "heads", "kv_heads", "steps"), DIALOGUES)
def test_the_three_modes_on_executorch_dialogues(storage, dim, heads, kv_heads, steps):
    dtype = torch.float32 if dim <= 8 else torch.float16
    fused, apart = (HOST.cache(1, kv_heads, 180, dim, dtype=dtype) for _ in range(2))
    theirs = torch.full((2, 1, 180, kv_heads, dim), math.nan, dtype=dtype)
    for tokens, stop in zip(steps, itertools.accumulate(steps), strict=True):
        new = inputs(HOST, tokens, tokens, dim, None, (heads, kv_heads), 1, dtype)
        q, k, v = (x.transpose(1, 2) for x in new)
        out = executorch.sdpa_with_kv_cache(q, k, v, *theirs, stop - tokens, tokens, is_causal=True)
        assert_matches_formula(out, q, *theirs[:, :, :stop], causal=True)

        assert torch.equal(heedful.cached_attention(new[0], fused, *new[1:]).transpose(1, 2), out)
        apart.append(*new[1:])
        assert torch.equal(heedful.cached_attention(new[0], apart).transpose(1, 2), out)
        weights = heedful.vulkan.attention_weights(new[0], apart)
        check_weights(weights[..., :stop], new[0], theirs[0, :, :stop].transpose(1, 2), causal=True)
        assert not weights[..., stop:].any()


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 4, 4, 8), (1, 2, 4, 8, 8), (1, 4, 4, 16, 16), (2, 4, 8, 8, 16), (1, 8, 4, 4, 32),
     (1, 2, 5, 4, 32), (1, 8, 4, 8, 32)],
    ids=str,
)  # fmt: skip
def test_executorch_general_shapes(shape):
    batch, heads, q_len, k_len, dim = shape
    tensors = inputs(HOST, q_len, k_len, dim, None, (heads, heads), batch, torch.float32)
    check(*tensors)
    check(*tensors, mask=torch.randn(batch, heads, q_len, k_len))


def test_every_length_and_head_dim_modulo_4(storage):
    for q_len, k_len, dim in itertools.product(
        (1, 2, 3, 4, 33, 34, 35, 36), range(37, 41), range(5, 9)
    ):
        q, k, v = inputs(HOST, q_len, k_len, dim, heads=(2, 1), dtype=torch.float32)
        cache = HOST.cache(2, 1, k_len, dim, dtype=q.dtype)
        cache.append(k, v)
        assert torch.equal(heedful.cached_attention(q, cache), check(q, k, v, causal=True))
        check_weights(heedful.vulkan.attention_weights(q, k, causal=True), q, k, causal=True)


def test_weights_with_every_option(storage):
    q, k, _ = inputs(HOST, 30, 701)
    options = make_options(EVERYTHING, HOST, 2, 4, 30, 701)
    weights, lse = heedful.vulkan.attention_weights(q, k, return_lse=True, **options)
    assert_lse_close(lse, check_weights(weights, q, k, **options))
    weights, lse = heedful.vulkan.attention_weights(
        q, filled_cache(HOST, [0, 0], 8), return_lse=True
    )
    assert not weights.any() and lse.isneginf().all()


def test_rows_move_on_the_device(storage):
    cache = filled_cache(HOST, [9, 0, 30], 30, quant="int4")
    twin, before = copy.deepcopy(cache), cache.dequantize()
    cache.reorder([2, 0, 0])
    assert cache.lengths.tolist() == [30, 9, 9]
    for moved, kept, old in zip(cache.dequantize(), twin.dequantize(), before, strict=True):
        assert torch.equal(moved, old[[2, 0, 0]]) and torch.equal(kept, old)


def test_a_step_is_one_small_submission_and_compiles_nothing(vulkan, monkeypatch):
    cache = filled_cache(HOST, [5, 9], 2100)
    q, k, v = inputs(HOST, 1, 1)
    heedful.cached_attention(q, cache, k, v)
    uploads, submissions, queue = [], [], vulkan.queue
    write, submit = queue.write_buffer, queue.submit
    monkeypatch.setattr(vulkan, "_compile", None)
    monkeypatch.setattr(queue, "write_buffer", lambda *x: uploads.append(len(x[2])) or write(*x))
    monkeypatch.setattr(queue, "submit", lambda x: submissions.append(x) or submit(x))
    for more in (1, 50, 2000):
        cache.append(*inputs(HOST, 1, more)[1:])
        uploads.clear()
        submissions.clear()
        out = heedful.cached_attention(q, cache, k, v)
        assert len(submissions) == len(uploads) == 1
        assert uploads[0] < q.nbytes + k.nbytes + v.nbytes + 1024
        assert_ragged_close(out, q, *cache.dequantize(), cache.lengths.tolist(), causal=True)


def test_threads_share_a_device(adapter):
    calls = [inputs(HOST, 1, length) for length in (40, 900)]
    expected, found = [check(*x) for x in calls], [[], []]

    def repeat(call, results):
        with heedful.vulkan.use(adapter), heedful.use_backend("vulkan"):
            results += [heedful.attention(*call) for _ in range(20)]

    threads = [threading.Thread(target=repeat, args=x) for x in zip(calls, found, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for results, out in zip(found, expected, strict=True):
        assert len(results) == 20 and all(torch.equal(x, out) for x in results)


def test_compiled_code_breaks_its_graph_at_the_cache():
    def step(q, cache, k, v):
        return heedful.cached_attention(q * 2, cache, k, v) + 1

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager")
    caches = (cache := filled_cache(HOST, [5, 9], 16)), copy.deepcopy(cache)
    for _ in range(3):
        q, k, v = inputs(HOST, 1, 1)
        assert torch.equal(compiled(q, caches[0], k, v), step(q, caches[1], k, v))
    assert caches[0].lengths.tolist() == [8, 12]
