"""Other adapters than this one: their limits, their features, and the configs that they get."""

import itertools
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from conftest import BACKENDS
from support import EVERYTHING, check, check_cached, filled_cache, inputs, make_options

import heedful
import heedful.vulkan
from heedful import KVCache, UnsupportedError
from heedful._backends.vulkan import configs
from heedful._backends.vulkan.rows import own_layout
from heedful._backends.vulkan.shaders import STORAGES, Layouts
from heedful._runtime.tuning import lookup

HOST = BACKENDS["vulkan"]


def layouts_for(dim, dtype=torch.float16):
    return Layouts(*[own_layout("buffer", dtype, dim, None)] * 3)


def like(device, kind, **limits):
    return SimpleNamespace(
        adapter=replace(device.adapter, kind=kind),
        limits=device.limits._replace(**limits),
        has_subgroups=device.has_subgroups,
    )


def hold_to(device, monkeypatch, **limits):
    """Lower the limits. Returns the sizes of all that is then allocated or dispatched."""
    device.limits = device.limits._replace(**limits)
    seen = SimpleNamespace(buffers=[], textures=[], grids=[])

    def watch(owner, name, note):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, **o: note(*x, **o) or call(*x, **o))

    from wgpu.backends.wgpu_native import GPUComputePassEncoder

    watch(device, "reserve", lambda name, size: seen.buffers.append(size))
    watch(device.gpu, "create_buffer", lambda size, usage: seen.buffers.append(size))
    watch(device.gpu, "create_texture", lambda size, **_: seen.textures.extend(size))
    watch(GPUComputePassEncoder, "dispatch_workgroups", lambda _, *grid: seen.grids.append(grid))
    return seen


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("binding", [2**15, 2**18])
def test_calls_past_the_limits_go_in_pieces(vulkan, monkeypatch, storage, binding):
    """The smaller binding holds one head, and the larger one two sequences."""
    seen = hold_to(vulkan, monkeypatch, binding_bytes=binding, texture_size=64, workgroups=24)
    q, k, v = inputs(HOST, 70, 250, heads=(6, 3), batch=3)
    options = make_options(EVERYTHING, HOST, 3, 6, 70, 250)
    with heedful.vulkan.use(storage=storage):
        check(q, k, v, **options)
        cache = HOST.cache(3, 3, 250, 64, dtype=q.dtype)
        cache.append(k[:, :, :180], v[:, :, :180], [180, 20, 0])
        cache.reorder([1, 0, 0])
        out = heedful.cached_attention(q, cache, k[:, :, 180:], v[:, :, 180:], counts=[70, 70, 3])
        assert torch.equal(out, check_cached(q, cache, [70, 70, 3]))
        assert torch.equal(cache.dequantize()[1][1], torch.cat([v[0, :, :180], v[1, :, 180:]], 1))
        check_cached(q[:, :, :1], cache, sinks=options["sinks"], alibi=options["alibi"])
        weights = heedful.vulkan.attention_weights(q[:, :, :9], k)
    torch.testing.assert_close(weights, heedful.attention_weights(q[:, :, :9], k))
    assert max(seen.buffers) <= binding and max(seen.textures, default=0) <= 64
    assert max(map(max, seen.grids)) <= 24


def test_what_cannot_be_divided_is_refused_with_the_limit(vulkan):
    vulkan.limits = vulkan.limits._replace(binding_bytes=2047 * 128, texture_size=64)
    q, k, v = inputs(HOST, 1, 2047)
    # Only their padding takes these past the limit.
    for call in (lambda: heedful.attention(q, k, v), lambda: filled_cache(HOST, [1], 2047)):
        with pytest.raises(UnsupportedError, match=r"2,047 tokens .* limit of 262,016 bytes"):
            call()
    with pytest.raises(UnsupportedError, match="textures of 64 texels a side"):
        KVCache(1, 1, 600, 64, dtype=q.dtype, device="vulkan", storage="texture")
    cache = filled_cache(HOST, [5, 5], 8)
    with pytest.raises(UnsupportedError, match=r"one token .* limit of 262,016 bytes"):
        heedful.cached_attention(q.repeat(1, 600, 1, 1), cache, k[:, :, :1], v[:, :, :1])
    assert cache.lengths.tolist() == [5, 5]


def test_a_long_prefill_is_several_submissions_with_the_same_bits(vulkan, monkeypatch):
    q, k, v = inputs(HOST, 200, 200)
    whole = check(q, k, v, causal=True)
    flops = 4 * q[..., 0].numel() * 200 * 64
    vulkan.limits = vulkan.limits._replace(flops=flops // 5)
    with vulkan.timed() as submissions:
        assert torch.equal(heedful.attention(q, k, v, causal=True), whole)
    assert len(submissions) >= 5 and min(submissions) > 0


def test_a_workgroup_never_takes_all_of_very_many_keys(vulkan, monkeypatch):
    monkeypatch.setitem(configs.WORKGROUPS, vulkan.adapter.kind, 1)
    q, k, v = inputs(HOST, 33, 70_000, 8, heads=(1, 1), batch=1, dtype=torch.float32)
    check(q, k, v + 3)
    check(q[:, :, :1], k, v + 3)


def test_rounding_does_not_build_up_over_a_wide_float32_head(vulkan):
    for _ in range(20):
        check(*inputs(HOST, 40, 300, 512, heads=(1, 1), batch=1, dtype=torch.float32))


@pytest.mark.parametrize(
    ("kind", "rows", "is_lone"),
    [
        *(("discrete", rows, False) for rows in (1, 4, 8, 280)),
        ("discrete", 4, True),
        ("integrated", 280, False),
    ],
)
def test_the_configs_of_gpus(vulkan, monkeypatch, kind, rows, is_lone):
    config = configs.heuristic(rows, layouts_for(128), like(vulkan, kind), is_lone)
    monkeypatch.setitem(lookup.explicit, f"vulkan_{config.shader}", asdict(config))
    group, tokens = min(rows, 4), max(rows // 4, 1)
    cache = filled_cache(HOST, [2100, 77], 2100, 128, 1)
    q = HOST.randn(2, group, tokens, 128)
    check_cached(q, cache)
    check_cached(q, cache, **make_options(EVERYTHING, HOST, 2, group, tokens, 2100))


def test_a_config_tuned_on_a_cpu_cache_serves_one_on_the_device(vulkan):
    q, keys = HOST.randn(1, 4, 1, 64), []
    for device in ("cpu", "vulkan"):
        with lookup.trying({}) as choices:
            heedful.cached_attention(q, KVCache(1, 2, 64, 64, dtype=q.dtype, device=device))
        keys += choices
    assert keys[0] == keys[1] and keys[0].kernel == "vulkan_decode"


def test_every_adapter_gets_a_config_within_its_limits(vulkan):
    for kind, memory, dim, dtype, rows in itertools.product(
        ("discrete", "integrated", "software"), (2**14, 2**15, 3 * 2**14), range(8, 513, 8),
        (torch.float16, torch.float32), (1, 4, 32, 33),
    ):  # fmt: skip
        device = like(vulkan, kind, threads=128, workgroup_bytes=memory)  # Vulkan's least, and more
        config = configs.heuristic(rows, layouts := layouts_for(dim, dtype), device)
        assert config.threads <= 128 and config.workgroup_bytes(layouts) <= memory


def test_without_subgroups_or_float16_subnormals(vulkan):
    assert vulkan.has_subgroups or vulkan.adapter.kind != "software"  # or no test would use them
    vulkan.has_subgroups, vulkan.flushes_subnormals = False, True
    q, k, v = inputs(HOST, 2, 300)
    check(q, k, v, causal=True)
    assert check(q, k, v * 2**-16).any()
