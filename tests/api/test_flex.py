"""`heedful.flex_attention`, against PyTorch's own and against float64."""

import subprocess
import sys

import pytest
import torch
from support import assert_close, inputs
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import flex_attention as flex

import heedful
from heedful._spec.reference import reference
from heedful.export import standalone

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def banded(b, h, q, kv):
    return (q - kv < 20 + 9 * h) & (kv - q < 5 * b + 1)


def tilted(score, b, h, q, kv):
    return score + (q - kv) * (h + 1) / 50


def randn(*shapes, **form):
    return [torch.randn(shape, dtype=torch.float64, **form) for shape in shapes]


@pytest.mark.parametrize("backend", ["torch", "torch-gpu", "triton"], indirect=True)
@pytest.mark.parametrize("size", [128, (7, 24)], ids=str)
def test_block_masks_of_any_size(backend, size):
    qkv = inputs(backend, 70, 90, 16, heads=(2, 1))
    mask = flex.create_block_mask(banded, 2, 2, 70, 90, backend.device, BLOCK_SIZE=size)
    out = heedful.flex_attention(*qkv, tilted, mask, enable_gqa=True)
    options = {"score_mod": tilted, "mask_mod": banded, "top_left": True}
    assert_close(out, *(reference(*qkv, dtype=x, **options)[0] for x in (torch.float64, out.dtype)))


@pytest.mark.integration
def test_it_returns_what_pytorch_does():
    q, k, v = randn((2, 4, 30, 16), (1, 2, 50, 16), (1, 2, 50, 32))
    mask = flex.create_block_mask(flex.and_masks(banded, flex.noop_mask), 2, 4, 30, 50, "cpu")
    call, request = (q, k, v, tilted, mask, 0.3, True), flex.AuxRequest(lse=True)
    ours = heedful.flex_attention(*call, return_aux=request)
    theirs = flex.flex_attention(*call, return_aux=request)
    assert type(ours[1]) is type(theirs[1])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(heedful.flex_attention(*call, True), (theirs[0], theirs[1].lse))


def test_max_scores():
    q, k, v = (x.float() for x in randn(*[(1, 2, 9, 8)] * 3))
    _, aux = heedful.flex_attention(q, k, v, tilted, return_aux=flex.AuxRequest(max_scores=True))
    places = torch.arange(2)[:, None, None], torch.arange(9)[:, None], torch.arange(9)
    torch.testing.assert_close(aux.max_scores, tilted(q @ k.mT / 8**0.5, 0, *places).amax(3))
    assert aux.lse is None


def test_the_lists_count_and_their_changes_are_seen():
    """Full blocks do not ask the function, and blocks in neither list are hidden."""
    qkv = randn(*[(1, 1, 8, 8)] * 3)
    ones, full = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[1, 0], [1, 0]]]]).int()
    mask = flex.BlockMask.from_kv_blocks(
        ones, full * 0, ones.clone(), full, 4, lambda b, h, q, kv: kv == 0, compute_q_blocks=False
    )
    dense = torch.tensor([1, 0, 0, 0, 1, 1, 1, 1]).bool().repeat(8, 1)
    for _ in range(2):
        out = heedful.flex_attention(*qkv, block_mask=mask)
        torch.testing.assert_close(out, reference(*qkv, mask=dense)[0])
        mask.full_kv_num_blocks[0, 0, 1] = dense[4:, 4:] = 0


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((1, 1, 9, 8), "made for 8 queries and 8 keys, found one for 9"), ((3, 1, 8, 8), "broadcast")],
)
def test_a_mask_for_another_call_is_refused(sizes, message):
    mask = flex.create_block_mask(banded, *sizes, "cpu")
    with pytest.raises(ValueError, match=f"^block_mask: .*{message}"):
        heedful.flex_attention(*randn(*[(2, 1, 8, 8)] * 3), block_mask=mask)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 9, dtype=torch.float64))
        self.reach = 4

    def functions(self):
        def relative(score, b, h, q, kv):
            distance = torch.clamp(q - kv, -self.reach, self.reach)
            return score.tanh() * 2.5 + self.table[h][distance]

        return {"score_mod": relative, "mask_mod": banded}

    def forward(self, q, k, v, mask=None):
        if mask is None:
            return heedful.attention(q, k, v, **self.functions())
        return heedful.flex_attention(q, k, v, self.functions()["score_mod"], mask)


@pytest.mark.integration
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic):
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length, layer.reach in ((40, 4), (50, 2)):
        qkv = randn(*[(2, 2, length, 8)] * 3, requires_grad=True)
        mask = flex.create_block_mask(banded, 2, 2, length, length, "cpu", BLOCK_SIZE=16)
        outs = compiled(*qkv, mask), layer(*qkv)
        torch.testing.assert_close(*outs)
        leaves = (*qkv, layer.table)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in outs))


@pytest.mark.integration
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_functions(strict, tmp_path):
    layer, length = Layer(), torch.export.Dim("length", min=2)
    example, other = (tuple(randn(*[(2, 2, n, 8)] * 3)) for n in (10, 33))
    program = torch.export.export(layer, example, dynamic_shapes=[{2: length}] * 3, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2")
    torch.testing.assert_close(loaded.module()(*other), layer(*other))


@pytest.mark.integration
def test_a_standalone_program_has_its_functions_in_pytorchs_operators():
    layer, graphs = Layer().requires_grad_(False), []
    example = tuple(randn(*[(2, 2, 30, 8)] * 3))
    program = standalone(torch.export.export(layer, example))
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    with torch.no_grad():
        out = torch.compile(program.module(), backend=backend, fullgraph=True)(*example)
    torch.testing.assert_close(out, layer(*example))
    assert "aten.tanh" in graphs[0]
    assert "ops.heedful" not in graphs[0]


AFTER_THE_MAIN_THREAD = """
import threading, torch, heedful
def serve():
    threading.main_thread().join()
    q = torch.randn(1, 2, 9, 8)
    out = heedful.attention(q, q, q, mask_mod=lambda b, h, i, j: i >= j)
    print(torch.allclose(out, heedful.attention(q, q, q, causal=True), atol=1e-5))
threading.Thread(target=serve).start()
"""


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread then")
def test_a_new_function_in_a_thread_that_outlives_the_main_one():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["True"], result.stderr
