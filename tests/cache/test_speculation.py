"""Trees of drafted tokens, and keeping the accepted branch."""

import copy

import pytest
import torch
from conftest import skip_if_refused
from support import assert_close, filled_cache, inputs

import heedful
from heedful._spec.reference import reference

PARENTS = [-1, 0, 0, 1, 2, 2, -1, 5, 7, 3]


def path_to(token):
    return [] if token < 0 else [*path_to(PARENTS[token]), token]


def tree_of(backend):
    seen = [[other in path_to(token) for other in range(10)] for token in range(10)]
    return backend.tensor([seen])


def assert_like_its_branch(out, q, keys, values, held, **options):
    """`[heads, tokens, dim]` of one row, against each token's branch decoded on its own."""
    for token in range(q.shape[1]):
        slots = [*range(held), *(held + x for x in path_to(token))]
        qkv = q[None, :, token : token + 1], keys[None, :, slots], values[None, :, slots]
        truth, plain = (reference(*qkv, dtype=x, **options)[0] for x in (torch.float64, q.dtype))
        assert_close(out[None, :, token : token + 1], truth, plain)


@pytest.mark.parametrize("form", [{}, {"page_size": 4, "quant": "int8"}], ids=str)
@pytest.mark.parametrize("positional", [False, True])
def test_a_token_sees_its_branch_at_its_depth(backend, form, positional):
    lengths, counts = [187, 0, 61], [10, 10, 6]
    cache, (q, k, v) = filled_cache(backend, lengths, 200, **form), inputs(backend, 10, 10, batch=3)
    options = {"window": (2, 0), "alibi": backend.tensor(torch.rand(4))} if positional else {}
    with skip_if_refused():
        out = heedful.cached_attention(
            q, cache, k, v, counts=counts, tree=tree_of(backend), **options
        )
    for row, (keys, values) in enumerate(zip(*cache.dequantize(), strict=True)):
        own = (x[row, :, : counts[row]] for x in (out, q))
        assert_like_its_branch(*own, keys, values, lengths[row], **options)


def test_trees_in_a_packed_step(backend):
    cache, (q, k, v) = filled_cache(backend, [70, 9], 100), inputs(backend, 14, 14, batch=1)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    with skip_if_refused():
        out = heedful.varlen_cached_attention(
            q, cache, [0, 4, 14], 10, k, v, rows=[1, 0], tree=tree_of(backend), window=(5, 0)
        )
    keys, values = cache.dequantize()
    for row, tokens, held in (1, slice(0, 4), 9), (0, slice(4, 14), 70):
        own = (x[tokens].transpose(0, 1) for x in (out, q))
        assert_like_its_branch(*own, keys[row], values[row], held, window=(5, 0))


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("quant", [None, "fp8", "int4"])
def test_keep_closes_the_gaps(backend, quant, page_size):
    cache = filled_cache(backend, [50, 22, 30, 9], 64, quant=quant, page_size=page_size)
    cache.fork(0, 2)
    before = cache.dequantize()
    with skip_if_refused():
        cache.keep([37, 12, 50, 2], [[0, 2, 5, 7, 12], [1, 3, 4, 6, 8, 9], [], [6]])
    assert cache.lengths.tolist() == [42, 18, 50, 3] and not cache.overflowed.any()
    slots = (
        [*range(37), 37, 39, 42, 44, 49],
        [*range(12), 13, 15, 16, 18, 20, 21],
        range(50),
        [0, 1, 8],
    )
    for side, (now, then) in enumerate(zip(cache.dequantize(), before, strict=True)):
        for row, kept in enumerate(map(list, slots)):
            # Row 1 gets another centre, so its last two keys are rounded again.
            slack = 0.4 if quant and (side, row) == (0, 1) else 0
            found = now[row, :, : len(kept)]
            torch.testing.assert_close(found, then[row, :, kept], atol=slack, rtol=0)
            assert torch.equal(found[:, :16], then[row, :, kept[:16]])
    if page_size:
        assert cache.free_pages == 64 - (11 + 5 + 13 - 9 + 1)


@pytest.mark.parametrize("indices", [[1, 0], [1, 1], [0, 4], [-1, 2], [-2, -1]])
def test_indices_that_cannot_be_kept(indices):
    cache = heedful.KVCache(2, 1, 16, 8, page_size=4)
    cache.append(*torch.randn(2, 2, 1, 8, 8))
    before, given = copy.deepcopy(cache), torch.tensor([[1, 3], indices])
    with pytest.raises(ValueError, match=r"indices: expected rising .* row 1"):
        cache.keep(4, given)
    assert torch.equal(cache.dequantize()[0], before.dequantize()[0])
    torch.compiler.reset()
    torch.compile(cache.keep, backend="aot_eager", fullgraph=True)(4, given)
    assert cache.overflowed.tolist() == [False, True] and cache.lengths[0] == 6
    assert torch.equal(cache.dequantize()[1][0, :, 4:6], before.dequantize()[1][0, :, [5, 7]])


def test_a_tree_needs_causal():
    q, cache = torch.randn(1, 1, 2, 8), heedful.KVCache(1, 1, 16, 8)
    with pytest.raises(ValueError, match="tree: expected causal=True"):
        heedful.cached_attention(q, cache, q, q, tree=torch.ones(1, 2, 2).bool(), causal=False)
    assert cache.lengths == 0
