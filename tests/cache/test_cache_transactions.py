"""A call on a cache happens whole or not at all, also beside calls from other threads."""

import contextlib
import copy
import gc
import io
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import VULKAN_ADAPTER
from support import check_cached, filled_cache, inputs

import heedful
from heedful import KVCache
from heedful.compat.executorch import sdpa_with_kv_cache
from heedful.compat.flash_attn import flash_attn_with_kvcache

FORMS = [{"quant": "int8"}, {"page_size": 4}]
CHANGES = {
    "attend": lambda cache, q, k, v: heedful.cached_attention(q, cache, k, v),
    "append": lambda cache, q, k, v: cache.append(k, v, [3, 0, 1]),
    "truncate": lambda cache, *_: cache.truncate([2, 9, 17]),
    "reorder": lambda cache, *_: cache.reorder([2, 0, 0]),
    "fork": lambda cache, *_: cache.fork(0, 2),
    "reset": lambda cache, *_: cache.reset(2),
}


def state(cache):
    pages = [] if cache.free_pages is None else [cache.free_pages]
    return [x.clone() for x in (*cache.dequantize(), cache.lengths, cache.overflowed, *pages)]


def is_alike(first, second):
    return all(map(torch.equal, first, second))


@contextlib.contextmanager
def interrupted(after, within="heedful"):
    """Ctrl-C, once so many of the library's lines have run. Yields the lines that did."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == after:
            raise KeyboardInterrupt
        return trace

    def enter(frame, *_):
        # Python takes no signal between a block's end and its `__exit__`, but a tracer would.
        if frame.f_code.co_name == "whole" or "lock" in frame.f_code.co_names:
            return None
        name = frame.f_globals.get("__name__", "")
        return trace if name.startswith(within) and ".kernels." not in name else None

    previous = sys.gettrace()
    sys.settrace(enter)
    try:
        yield lines
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_an_interrupted_call_leaves_the_cache_as_it_was(backend, form, change):
    cache, tensors = filled_cache(backend, [14, 3, 19], 24, **form), inputs(backend, 3, 3, batch=3)
    before, whole = state(cache), copy.deepcopy(cache)
    CHANGES[change](copy.deepcopy(cache), *tensors)  # plans it
    for x in (cache, whole):  # a cache's first append takes more lines
        x.append(*tensors[1:], [0, 0, 0])
    with interrupted(-1) as lines:
        CHANGES[change](whole, *tensors)
    count, places = next(lines), 5 if backend.interpreted else 20
    for line in [count - 12, *random.Random(change).sample(range(count - 12), places)]:
        spare = copy.deepcopy(cache)
        with contextlib.suppress(KeyboardInterrupt), interrupted(line):
            CHANGES[change](cache, *tensors)
            # It ended sooner this time, as a wait for a Vulkan device may.
            cache, places = spare, places - 1
        assert is_alike(state(cache), before), line
    assert places > 0
    CHANGES[change](cache, *tensors)
    assert is_alike(state(cache), state(whole))


@pytest.mark.parametrize("module", ["read_back", "work", "device"])
def test_a_vulkan_device_survives_an_interrupt_at_any_line(backend, module, monkeypatch):
    if backend.name != "vulkan":
        pytest.skip("only vulkan maps buffers")
    # Without the spinning, each line has the same place in every run.
    monkeypatch.setattr("heedful._backends.vulkan.read_back.SPIN_SECONDS", -1)
    cache, within = filled_cache(backend, [14, 3], 24), f"heedful._backends.vulkan.{module}"
    first, second = (inputs(backend, 1, 1)[0] for _ in range(2))
    truth = check_cached(second, cache)
    with interrupted(-1, within) as lines:
        heedful.cached_attention(first, cache)
    count = next(lines)
    assert count > 0
    for line in range(count):
        with contextlib.suppress(KeyboardInterrupt), interrupted(line, within):
            heedful.cached_attention(first, cache)
        assert torch.equal(heedful.cached_attention(second, cache), truth), line


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_a_step_that_runs_out_of_memory_can_be_tried_again(backend, form, is_watched, monkeypatch):
    cache, (q, k, v) = filled_cache(backend, [3, 6], 8, **form), inputs(backend, 1, 1)
    heedful.cached_attention(q, cache, k, v)
    before = state(cache)

    def fail(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty_strided", fail)
        patch.setattr("heedful._runtime.memory.empty_on_current_gpu", fail)
        for _ in range(3):
            watch = torch.device(backend.device) if is_watched else contextlib.nullcontext()
            with watch, pytest.raises(torch.OutOfMemoryError):
                heedful.cached_attention(q, cache, k, v)
    assert is_alike(state(cache), before)
    assert torch.equal(heedful.cached_attention(q, cache, k, v), check_cached(q, cache))
    assert cache.lengths.tolist() == [5, 8]


@pytest.mark.parametrize("page_size", [None, 2])
def test_threads_append_to_their_own_rows(backend, page_size):
    steps = 4 if backend.interpreted else 60
    cache = backend.cache(3, 2, steps, 64, dtype=torch.float16, page_size=page_size)
    q, k, v = inputs(backend, 1, steps, batch=3)
    truth = heedful.attention(q, k, v)
    if backend.device == "cuda":
        torch.cuda.synchronize()

    def work(row):
        stream = torch.cuda.Stream() if backend.device == "cuda" else contextlib.nullcontext()
        counts = [int(row == x) for x in range(3)]
        adapter = heedful.vulkan.use(VULKAN_ADAPTER) if backend.name == "vulkan" else None
        with heedful.use_backend(backend.name), stream, adapter or contextlib.nullcontext():
            for new in zip(k.split(1, 2), v.split(1, 2), strict=True):
                out = heedful.cached_attention(q, cache, *new, counts=counts)
            return out[row].cpu()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as threads:
            outs = list(threads.map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert is_alike(cache.dequantize(), (k, v))
    assert page_size is None or cache.free_pages == 0
    torch.testing.assert_close(torch.stack(outs), truth.cpu(), atol=2e-3, rtol=0)


def test_keys_and_values_in_one_place_are_read_but_not_written(backend):
    z, (q, k, v) = backend.randn(2, 2, 9, 64), inputs(backend, 1, 1)
    before, rows = z.clone(), z[:1].clone().expand_as(z)
    for keys, values in ((z, z), (z[:, :, 1:], z[:, :, :-1]), (rows, z)):
        cache = KVCache.wrap(keys, values, [3, 4])
        check_cached(q, cache)
        with pytest.raises(ValueError, match="of its own"):
            cache.append(k, v)
        assert cache.lengths.tolist() == [3, 4]
    q, k, v, z = (x.transpose(1, 2) for x in (q, k, v, z))
    with pytest.raises(ValueError, match="of its own"):
        flash_attn_with_kvcache(q, z, z, k, v, cache_seqlens=3)
    with pytest.raises(ValueError, match="of its own"):
        sdpa_with_kv_cache(q, k, v, z, z[:], 3, 1)
    assert torch.equal(z.transpose(1, 2), before)


def test_exactly_the_views_that_share_an_entry_are_refused():
    chance, memory, outcomes = random.Random(0), torch.zeros(400), set()
    for _ in range(300):
        shape = [chance.randint(1, 3) for _ in range(4)]
        layouts = [
            (shape, [chance.randint(0, 40) for _ in shape], chance.randint(0, 60)) for _ in "kv"
        ]
        places = torch.stack([torch.arange(400).as_strided(*x) for x in layouts])
        cache = KVCache.wrap(*(memory.as_strided(*x) for x in layouts), [0] * shape[0])
        outcomes.add(shares := len(places.unique()) < places.numel())
        with pytest.raises(ValueError, match="of its own") if shares else contextlib.nullcontext():
            cache.append(torch.ones(shape), torch.ones(shape))
    assert outcomes == {True, False}


@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_a_copy_is_a_cache_of_its_own_in_inference_mode_too(backend, form):
    cache, (q, k, v) = filled_cache(backend, [20, 3], 24, **form), inputs(backend, 1, 1)
    with torch.inference_mode():
        twins = [copy.deepcopy(cache)]
    if cache.device.type != "vulkan":
        torch.save(cache, file := io.BytesIO())
        twins.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    outs = [heedful.cached_attention(q, x, k, v) for x in (*twins, cache)]
    assert all(torch.equal(out, outs[-1]) for out in outs)
    assert all(x.lengths.tolist() == [21, 4] for x in (*twins, cache))


def test_graphs_that_are_freed_leave_no_memory_behind(backend):
    if backend.name not in ("hopper", "triton") or backend.device != "cuda":
        pytest.skip("needs a GPU's kernels")
    cache, q = filled_cache(backend, [9000], 9000, 128), backend.randn(1, 8, 1, 128)
    expected, sizes = heedful.cached_attention(q, cache), []
    for _ in range(60):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = [heedful.cached_attention(q, cache) for _ in range(30)]
        graph.replay()
        assert torch.equal(outs[-1], expected) and torch.equal(
            outs[0], heedful.cached_attention(q, cache)
        )
        del graph, outs
        gc.collect(1)
        sizes.append(torch.cuda.memory_allocated())
    assert sizes[-1] == sizes[5]
