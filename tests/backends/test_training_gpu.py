"""The promises of training that only a GPU can break."""

import pytest
import torch
from conftest import HAS_GPU
from support import (
    EVERYTHING,
    boundaries,
    check_gradients,
    deterministic,
    inputs,
    make_options,
    random_documents,
)

import heedful
from heedful.compat.flash_attn import flash_attn_func

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True),
]


def gradients(function, *tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_tiles_for_each_processor(backend, dim, exact):
    q, k, v = inputs(backend, 600, 600, dim, heads=(33, 11), batch=8, dtype=torch.bfloat16)
    with deterministic(exact):
        for options in ({}, {"causal": True}, {"window": (200, 0)}):
            check_gradients(q, k, v, **options)
        check_gradients(q[:, :, :100], k, v, window=(50, 0))  # whole tiles that no row sees


def test_many_tiles_with_every_option(backend):
    options = make_options(EVERYTHING, backend, 8, 33, 600, 600)
    tensors = inputs(backend, 600, 600, heads=(33, 11), batch=8)
    check_gradients(*tensors, **options)
    check_gradients(*tensors, **options | {"mask": options["mask"][0, 0]})  # a tile serves a group


def test_many_packed_sequences(backend):
    lengths = torch.randint(400, (2, 90)).tolist()
    q, k = (backend.randn(sum(x), heads, 64) for x, heads in zip(lengths, (8, 4), strict=True))
    cu = [boundaries(backend, x) for x in lengths]
    check_gradients(q, k, torch.randn_like(k), cu, causal=True)


def test_flash_attn_has_a_deterministic_switch_of_its_own(backend):
    tensors = backend.randn(3, 2, 2048, 8, 128, dtype=torch.bfloat16)
    first, *others = (gradients(flash_attn_func, *tensors, deterministic=True) for _ in range(10))
    assert all(all(map(torch.equal, first, x)) for x in others)


def test_a_graph_replays_with_new_dropout_and_lengths(backend):
    tensors, cu = backend.randn(3, 3000, 8, 64), boundaries(backend, [16, 5])

    def step():
        sizes = {"max_seqlen_q": 3000, "max_seqlen_k": 3000, "cu_seqlens_q": cu, "cu_seqlens_k": cu}
        return gradients(heedful.varlen_attention, *tensors, causal=True, dropout=0.2, **sizes)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for lengths in ([2900, 100], [0, 1234]):
        cu.copy_(boundaries(backend, lengths))
        graph.replay()
        previous = results[0].clone()
        torch.manual_seed(3)
        graph.replay()
        assert not torch.equal(results[0], previous)
        torch.manual_seed(3)
        torch.testing.assert_close(results, step(), atol=1e-4, rtol=1e-3)


def test_never_waits_for_the_device(backend):
    q, k, v = inputs(backend, 400, 400, heads=(2, 1))
    options = make_options(EVERYTHING, backend, 2, 2, 400, 400)
    leaves = [x.requires_grad_() for x in (q, k, v, *map(options.get, ("mask", "alibi", "sinks")))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        heedful.attention(q, k, v, dropout=0.1, **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.grad.isfinite().all() for x in leaves)


def test_new_lengths_compile_nothing(backend, monkeypatch):
    from triton import knobs

    def calls(length):
        tensors = inputs(backend, length, length + length % 3)
        gradients(heedful.attention, *tensors, causal=True)
        gradients(heedful.attention, *tensors, mask=backend.randn(length, length + length % 3) > 0)

    calls(100)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
    for length in [*range(1, 40), *range(128, 6000, 259), 16384]:
        calls(length)
    assert compiled == []


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_batches_and_heads_past_65535(backend, batch, heads):
    check_gradients(*inputs(backend, 4, 4, heads=(heads, heads), batch=batch), causal=True)


@pytest.mark.parametrize("least_rows", [1, 2**40])
def test_offsets_past_32_bits(backend, monkeypatch, least_rows):
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    monkeypatch.setattr("heedful._backends.triton.short_rows.LEAST_ROWS", least_rows)
    monkeypatch.setattr("heedful._dispatch.plans._plans", {})
    q, k, v = inputs(backend, 1024, 8, 128, heads=(1, 1), batch=1)
    # Enough items that none shares its rows among programs, which would change the bits.
    expected = gradients(heedful.attention, *(x.expand(4100, -1, -1, -1) for x in (q, k, v)))
    expected = [x[:1].clone() for x in expected]
    found = gradients(heedful.attention, *(x.expand(16400, -1, -1, -1) for x in (q, k, v)))
    assert found[1].numel() > 2**31
    assert all(torch.equal(x[-1:], y) for x, y in zip(found, expected, strict=True))
    del found
    torch.cuda.empty_cache()


def test_memory_is_linear(backend):
    q, k, v = inputs(backend, 65536, 65536, 128, heads=(2, 2), batch=1)
    documents = random_documents(backend, 1, 65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients(heedful.attention, q, k, v, causal=True, documents=documents)
    # The output and its remainder, three gradients, and dQ's sums in float32.
    assert torch.cuda.max_memory_allocated() - before < (1.5 + 3 + 2 + 0.3) * q.nbytes


def test_inductor_with_cuda_graphs(backend):
    def block(q, k, v):
        return heedful.attention(q.transpose(1, 2) * 2, k, v, causal=True).transpose(1, 2) + 1

    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        q, k, v = inputs(backend, 2100, 2100, heads=(16, 4))
        q = q.transpose(1, 2).contiguous()
        expected = gradients(block, q, k, v)
        torch.testing.assert_close(gradients(compiled, q, k, v), expected, atol=1e-3, rtol=2e-3)
