"""The promises that only a GPU can break."""

import concurrent.futures

import pytest
import torch
from conftest import HAS_GPU
from support import (
    EVERYTHING,
    assert_close,
    boundaries,
    check,
    check_packed,
    inputs,
    make_options,
    random_documents,
)

import heedful
from heedful._spec.reference import reference

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True),
]


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_tiles_for_each_processor(backend, dim):
    q, k, v = inputs(backend, 1100, 1100, dim, heads=(30, 6), batch=4, dtype=torch.bfloat16)
    for options in ({}, {"causal": True}, {"window": (200, 0)}):
        first = check(q, k, v, **options)
        assert all(torch.equal(heedful.attention(q, k, v, **options), first) for _ in range(10))
    check(q, k[:, :, :300], v[:, :, :300], causal=True)  # whole tiles without keys


@pytest.mark.parametrize("names", [EVERYTHING, EVERYTHING[:-1]], ids=len)
def test_many_tiles_with_every_option(backend, names):
    options = make_options(names, backend, 6, 24, 1100, 1100)
    check(*inputs(backend, 1100, 1100, heads=(24, 6), batch=6), **options)


def test_many_packed_sequences(backend):
    lengths = torch.randint(400, (2, 90)).tolist()
    q, k = (backend.randn(sum(x), heads, 64) for x, heads in zip(lengths, (8, 2), strict=True))
    check_packed(q, k, torch.randn_like(k), *(boundaries(backend, x) for x in lengths), causal=True)


def test_graph_replays_on_new_inputs_and_lengths(backend):
    q, k, v = backend.randn(3, 3000, 8, 64)
    cu = boundaries(backend, [16, 5])

    def call():
        return heedful.varlen_attention(q, k, v, cu, cu, 3000, 3000, causal=True)

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    for lengths in ([2900, 100], [0, 1234]):
        q.normal_()
        cu.copy_(boundaries(backend, lengths))
        graph.replay()
        assert torch.equal(out, call())


def test_runs_in_order_on_the_current_stream(backend):
    q, k, v = inputs(backend, 256, 256, heads=(8, 8), batch=1)
    expected = heedful.attention(heedful.attention(q, k, v), k, v)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = heedful.attention(heedful.attention(late.copy_(q), k, v), k, v)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_streams_run_side_by_side(backend):
    q, k, v = inputs(backend, 1100, 1100, heads=(16, 4))
    expected = check(q, k, v, causal=True)
    torch.cuda.synchronize()
    outs = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 10:
        with torch.cuda.stream(stream):
            outs.append(heedful.attention(q, k, v, causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def test_never_waits_for_the_device(backend):
    q, k, v = inputs(backend, 400, 400, heads=(2, 1))
    options = make_options(EVERYTHING, backend, 2, 2, 400, 400)
    cu = boundaries(backend, [400, 400])
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        dense = heedful.attention(q, k, v, **options)
        out = heedful.varlen_attention(*packed, cu, cu, 400, 400, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, dense.transpose(1, 2).flatten(0, 1))


def test_one_plan_serves_tensors_that_move_and_return(backend):
    sets = [inputs(backend, 70, 70) for _ in range(2)]
    for q, k, v in (*sets, (sets[0][0], sets[1][2], sets[0][1]), *sets):
        check(q.normal_(), k, v)


def test_first_call_in_a_new_thread(backend):
    q, k, v = inputs(backend, 70, 70)
    expected = heedful.attention(q, k, v).cpu()

    def call():
        with heedful.use_backend(backend.name):
            return heedful.attention(q, k, v)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(call).result().cpu(), expected)


def test_tensors_on_another_gpu(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(*(x.to("cuda:1") for x in inputs(backend, 70, 70)), causal=True)
    assert torch.cuda.current_device() == 0


def test_new_lengths_compile_nothing(backend, monkeypatch):
    from triton import knobs

    def calls(length):
        q, k, v = inputs(backend, length, length + length % 3, 72)
        heedful.attention(q, k, v, causal=True)
        heedful.attention(q, k, v, mask=backend.randn(length, k.shape[2]) > 0)
        heedful.attention(q, k, v, documents=random_documents(backend, 2, k.shape[2]))

    for length in (100, 2, 5, 10):  # one for each height of tile
        calls(length)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
    for length in [*range(1, 100), *range(128, 6000, 59), 16384]:
        calls(length)
    assert compiled == []


def test_mask_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    q, k, v = inputs(backend, 66000, 66000, 128, heads=(1, 1), batch=1, dtype=backend.finest)
    tokens = torch.arange(66000, device="cuda")
    out = heedful.scaled_dot_product_attention(q, k, v, tokens[:, None] >= tokens)
    rows = tokens[-1000::37]
    truth, plain = (
        reference(q, k, v, dtype=dtype, rows=rows, causal=True)[0]
        for dtype in (torch.float64, q.dtype)
    )
    assert_close(out[:, :, rows], truth, plain)


def test_extra_memory_is_small(backend):
    q, k, v = inputs(backend, 65536, 65536, 128, heads=(4, 2), batch=1)
    documents = random_documents(backend, 1, 65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = heedful.attention(q, k, v, causal=True, documents=documents)
    extra = torch.cuda.max_memory_allocated() - before - out.nbytes
    assert extra < 0.05 * (q.nbytes + k.nbytes + v.nbytes)


def test_float32_follows_the_tf32_switch(backend, monkeypatch):
    if backend.name == "hopper" or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("only triton uses TF32, from compute capability 8.0")
    q, k, v = inputs(backend, 300, 300, dtype=torch.float32)
    exact = check(q, k, v)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    out = heedful.attention(q, k, v)
    assert not torch.equal(out, exact)
    assert_close(out, reference(q, k, v)[0], reference(q, k, v, dtype=q.dtype)[0])


def test_inductor_with_cuda_graphs(backend):
    def block(q, k, v):
        return heedful.attention(q.transpose(1, 2) * 2, k, v, causal=True).transpose(1, 2) + 1

    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        q, k, v = inputs(backend, 2100, 2100, heads=(16, 4))
        q = q.transpose(1, 2).contiguous()
        assert torch.equal(compiled(q, k, v), block(q, k, v))
