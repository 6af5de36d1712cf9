"""Steps that are too large for the interpreter: many tiles, split walks, and graphs of any mix."""

import itertools

import pytest
import torch
from conftest import HAS_GPU
from support import (
    EVERYTHING,
    assert_ragged_close,
    assert_step_close,
    boundaries,
    check_cached,
    filled_cache,
    make_options,
    padded,
)

import heedful

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["hopper"], indirect=True),
]

HALF = torch.bfloat16
# The new tokens and all the keys of each sequence.
MIXES = {
    "prompts and tokens": [(1, 700), (300, 300), (0, 50), (11, 129), (43, 1001), (1, 1), (22, 22)],
    "one long walk": [(1, 9000), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (0, 0)],
    "split chunks": [(50, 5000), (2, 3), (30, 8191), (1, 17), (0, 0), (21, 2000), (5, 3)],
}


def check_step(backend, cache, counts, heads, dim, **options):
    q = backend.randn(sum(counts) + 3, heads, dim, dtype=HALF)
    edges = boundaries(backend, counts)
    out, lse = heedful.varlen_cached_attention(q, cache, edges, 300, return_lse=True, **options)
    assert_step_close(out, lse, q, cache, counts, list(range(len(counts))), **options)
    assert not out[-3:].any()


@pytest.mark.parametrize(
    ("heads", "dim", "form"),
    [
        (8, 128, {"page_size": 16}),
        (4, 256, {"value_dim": 192}),
        (6, 80, {"page_size": 1}),
        (6, 128, {"quant": "int8", "page_size": 16}),
        (6, 64, {"quant": ("int4", "fp8"), "page_size": 32}),
    ],
    ids=str,
)
def test_any_mix_over_any_cache(backend, heads, dim, form):
    for mix in MIXES.values():
        counts, lengths = (list(x) for x in zip(*mix, strict=True))
        cache = filled_cache(backend, lengths, 9000, dim, dtype=HALF, **form)
        check_step(backend, cache, counts, heads, dim)


def test_options_go_by_each_rows_head_and_token(backend):
    options = make_options(set(EVERYTHING) - {"bias", "documents"}, backend, 7, 10, 300, 9000)
    for mix in MIXES.values():
        counts, lengths = (list(x) for x in zip(*mix, strict=True))
        cache = filled_cache(backend, lengths, 9000, 64, dtype=HALF, page_size=8)
        check_step(backend, cache, counts, 10, 64, **options | {"window": (700, None)})


def test_a_padded_batch_of_long_queries(backend):
    cache = filled_cache(backend, [3000, 10, 200], 3000, 128, dtype=HALF, page_size=256)
    check_cached(backend.randn(3, 8, 150, 128, dtype=HALF), cache, [150, 3, 77])


def test_long_prompts_over_a_quantized_cache(backend):
    """They have rows enough to repay a dense copy."""
    cache = filled_cache(backend, [700, 300], 700, 128, dtype=HALF, quant="fp8", page_size=16)
    check_step(backend, cache, [290, 300], 8, 128)


def test_one_graph_replays_any_mix(backend):
    cache = filled_cache(backend, [9000] * 7, 9000, dtype=HALF, dim=128, page_size=16)
    q, edges = backend.randn(400, 8, 128, dtype=HALF), boundaries(backend, [1] * 7)
    heedful.varlen_cached_attention(q, cache, edges, 300, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = heedful.varlen_cached_attention(q, cache, edges, 300, return_lse=True)
    for mix in MIXES.values():
        counts, lengths = (list(x) for x in zip(*mix, strict=True))
        edges.copy_(boundaries(backend, counts))
        cache.lengths.copy_(backend.tensor(lengths))
        graph.replay()
        assert_step_close(out, lse, q, cache, counts, list(range(7)))
        assert not out[sum(counts) :].any()


def test_only_pages_in_sight_must_exist(backend):
    pool = backend.randn(2, 200, 2, 16, 128, dtype=HALF)
    pool[:, 0] = torch.nan
    table = 1 + torch.arange(180, device="cuda", dtype=torch.int32).view(3, 60)
    lengths, counts, window = backend.tensor([950] * 3, torch.int32), [40, 1, 70], (200, 0)
    cache = heedful.KVCache.wrap(*pool, lengths, table)
    q, edges = backend.randn(111, 8, 128, dtype=HALF), boundaries(backend, counts)
    whole, _ = heedful.varlen_cached_attention(q, cache, edges, 70, window=window, return_lse=True)
    table[0, :44], table[1, 50], table[2, :42] = -1, 200, 0
    out, _ = heedful.varlen_cached_attention(q, cache, edges, 70, window=window, return_lse=True)
    assert out[40].isnan().all()
    assert torch.equal(out[:40], whole[:40]) and torch.equal(out[41:], whole[41:])


def test_trees_that_span_blocks(backend):
    counts, lengths = [70, 5, 33], [190, 5, 2080]
    cache = filled_cache(backend, lengths, 2080, 128, dtype=HALF, page_size=16)
    tree = torch.eye(70, dtype=torch.bool).repeat(3, 1, 1)
    mask = torch.ones(3, 1, 70, 2080, dtype=torch.bool)
    for item, token in itertools.product(range(3), range(1, 70)):
        tree[item, token] |= tree[item, torch.randint(token, ())]
    for item, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        mask[item, 0, :, length - count : length] = tree[item, :, :count]
    q, edges = backend.randn(sum(counts), 6, 128, dtype=HALF), boundaries(backend, counts)
    out = heedful.varlen_cached_attention(q, cache, edges, 70, tree=tree.cuda())
    truth = padded(q, counts), *cache.dequantize(), lengths, counts
    assert_ragged_close(padded(out, counts), *truth, causal=True, mask=mask.cuda())


def test_a_mask_that_hides_nothing_keeps_invariant_bits(backend):
    q, k, v = (backend.randn(1, heads, 400, 128, dtype=HALF) for heads in (6, 2, 2))
    options = {"causal": True, "invariant": True}
    masked = heedful.attention(q, k, v, mask=q.new_ones(400, dtype=torch.bool), **options)
    assert torch.equal(masked, heedful.attention(q, k, v, **options))
