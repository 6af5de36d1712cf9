"""A decoding step's append finds its room in the launch that writes it."""

import copy

import pytest
import torch
from support import filled_cache, inputs

from heedful._backends.triton import append
from heedful._dispatch.plans import forget_plans
from heedful._ops import cache_ops
from heedful._runtime.launcher import watching
from heedful.tuning import use_config

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
FORMS = [{}, {"quant": "int8"}, {"page_size": 2, "pages": 24}, {"page_size": 4, "quant": "int4"}]


@pytest.mark.parametrize("rows", [1, 4, 8])  # six programs for each sequence, two, and one
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_one_launch_leaves_what_two_do(backend, form, rows, monkeypatch):
    one = filled_cache(backend, [14, 3, 0, 17], 21, **form)
    two, (_, k, v) = copy.deepcopy(one), inputs(backend, 3, 3, batch=4)
    monkeypatch.setattr(cache_ops, "_raises", lambda *_: False)  # as in a graph

    def launches_to_fill(cache):
        monkeypatch.setattr(cache._calls.room, "admit", lambda change: None)
        forget_plans()
        with use_config("write_rows", rows=rows), watching(run=True) as launches:
            for counts in ([3, 0, 2, 3], [3, 3, 1, 2]):
                cache.append(k, v, counts)
        return {launch.kernel.name for launch, _ in launches}

    assert launches_to_fill(one) == {"write_rows"}
    monkeypatch.setattr(append, "_count_booked", lambda *_: None)
    assert launches_to_fill(two) == {"reserve_slots", "write_rows"}
    forget_plans()
    # The last row reaches the capacity, and the third is the one that finds the pool empty.
    assert one.overflowed.tolist() == [False, False, "pages" in form, True]
    left = [x._calls.contents.by_name() for x in (one, two)]
    torch.testing.assert_close(*left, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("page_size", [None, 2])
def test_many_programs_share_the_books(backend, page_size):
    batch, heads, steps = (5, 3, 3) if backend.interpreted else (256, 40, 50)
    k, v = backend.randn(2, batch, heads, steps, 128)
    cache = backend.cache(batch, heads, steps, 128, dtype=k.dtype, page_size=page_size)
    for new in zip(k.split(1, 2), v.split(1, 2), strict=True):
        cache.append(*new)
    assert cache.lengths.tolist() == [steps] * batch and not cache.overflowed.any()
    assert all(map(torch.equal, cache.dequantize(), (k, v)))
    assert page_size is None or cache.free_pages == 0
