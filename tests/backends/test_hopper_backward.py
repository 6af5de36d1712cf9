"""What only Hopper's backward kernel does: handoffs between SMs, and its shortcuts at the ends."""

import pytest
import torch
from conftest import HAS_GPU
from support import check_gradients, deterministic, inputs

import heedful

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["hopper"], indirect=True),
    pytest.mark.parametrize("dim", [64, 128, 256]),
]


@pytest.mark.parametrize("exact", [False, True])
def test_walks_that_a_second_processor_finishes(backend, dim, exact):
    with deterministic(exact):
        for batch, heads in [(2, (15, 15)), (5, (32, 16))]:
            check_gradients(*inputs(backend, 1100, 777, dim, None, heads, batch, torch.bfloat16))


def test_tiles_of_one_step_follow_each_other(backend, dim):
    tensors = inputs(backend, 60, 777, dim, None, (40, 40), 3, torch.bfloat16)
    check_gradients(*tensors, window=(700, 9))


def test_keys_past_the_end_would_outweigh_all_the_others(backend, dim):
    q, k, v = inputs(backend, 1100, 777, dim, None, (15, 15), 2, torch.bfloat16)
    check_gradients(q.abs() * 4, k.abs() * -4, v)


def test_handoffs_repeat_in_a_graph(backend, dim):
    tensors = inputs(backend, 1100, 777, dim, None, (15, 15), 2, torch.bfloat16)

    def step():
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = heedful.attention(*leaves)
        return torch.autograd.grad(out, leaves[1:], out.detach())

    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, found, expected))
