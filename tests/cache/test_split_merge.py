"""Splits that a second launch merges: in a CUDA graph, and for tall tiles on many keys."""

import pytest
import torch
from conftest import HAS_GPU
from support import check, check_cached, filled_cache

import heedful
from heedful._backends.common import split_merge
from heedful._dispatch.plans import forget_plans
from heedful._runtime.launcher import watching

pytestmark = pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)


@pytest.fixture(autouse=True)
def _overlapping_launches(backend):
    if HAS_GPU and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("needs a GPU whose launches can overlap")


def in_two_launches(call, monkeypatch):
    forget_plans()
    with watching(run=True) as launches:
        if HAS_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = call()
            graph.replay()
        else:
            monkeypatch.setattr(split_merge, "pays", lambda *_: True)
            results = call()
    assert launches[-1][0].kernel.name == "merge_splits"
    return results


@pytest.mark.parametrize(
    ("lengths", "heads", "tokens"),
    [
        *((x, 4, 1) for x in ([900], [20], [200], [800, 790], [100, 900])),
        *((x, 4, 1) for x in ([900, 0, 310], [300, 20, 130] * 13) if HAS_GPU),
        *((x, 12, 2) for x in ([900], [800, 790], [40, 900, 310])),
        *((x, 24, 6) for x in ([900], [100, 900])),
    ],
)
def test_both_ways_give_the_same_bits(backend, monkeypatch, lengths, heads, tokens):
    cache = filled_cache(backend, lengths, 900, heads=1)
    q = backend.randn(len(lengths), heads, tokens, 64)
    options = {
        "counts": backend.tensor([tokens - row % 2 for row in range(len(lengths))]),
        "sinks": backend.randn(heads).float(),
    }

    def call():
        return heedful.cached_attention(q, cache, return_lse=True, **options)

    check_cached(q, cache, options["counts"].tolist(), sinks=options["sinks"])
    expected = call()
    assert all(map(torch.equal, in_two_launches(call, monkeypatch), expected))


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU: on the CPU such a length raises")
def test_a_faulty_row_stays_alone(backend, monkeypatch):
    cache = filled_cache(backend, [700, 650], 700, heads=1)
    q = backend.randn(2, 4, 1, 64)
    expected = check_cached(q, cache)
    cache.lengths[0] = 2**30
    out = in_two_launches(lambda: heedful.cached_attention(q, cache), monkeypatch)
    assert out[0].isnan().all()
    assert torch.equal(out[1], expected[1])


def test_a_tall_tile_grows_into_two_launches(backend):
    q, (k, v) = backend.randn(1, 40, 1, 64), backend.randn(2, 1, 1, 2200, 64)
    forget_plans()
    for length, merges in ((300, 0), (1100, 1), (2200, 0), (400, 0)):
        with watching(run=True) as first_launches:
            check(q, k[:, :, :length], v[:, :, :length])
        if HAS_GPU or length == 1100:  # the interpreter lists every launch
            assert [x.kernel.name for x, _ in first_launches].count("merge_splits") == merges


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_graph_of_many_steps_sees_each_append(backend):
    """The merge reads the lengths before it waits, and later kernels wait for it alone."""
    caches = [backend.cache(3, 1, 4000, 64, dtype=torch.float16) for _ in range(2)]
    k, v = backend.randn(2, 3, 1, 3000, 64)
    for cache in caches:
        cache.append(k, v, [3000, 2500, 100])
    q = backend.randn(3, 4, 1, 64)

    def steps(cache):
        x = q
        for _ in range(20):
            x = heedful.cached_attention(30 * x, cache, x[:, :1], q[:, 1:2])
            x = heedful.cached_attention(x, cache)
        return x

    assert torch.equal(*map(steps, caches))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = steps(caches[0])
    for _ in range(40):
        graph.replay()
        assert torch.equal(out, steps(caches[1]))
