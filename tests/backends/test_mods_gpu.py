"""`score_mod` and `mask_mod` in the Hopper kernels, at lengths with every kind of tile.

HEEDFUL_TEST_SEEDS=300 draws so many random functions.
"""

import os

import pytest
import torch
from mod_cases import check_functions, random_case
from support import boundaries, inputs, packed_reference
from torch.nn.attention.flex_attention import create_block_mask

import heedful
from heedful._backends.common import function_summary
from heedful._dispatch import plans
from heedful._spec.reference import reference

SEEDS = int(os.environ.get("HEEDFUL_TEST_SEEDS", "2"))

pytestmark = pytest.mark.parametrize("backend", ["hopper"], indirect=True)


def near_and_far(table):
    """The table is settled far from the diagonal, and the mask leaves all kinds of tiles."""

    def relative(score, b, h, q, kv):
        return score + table[h, (q - kv).clamp(-40, 40) + 40]

    def sees(b, h, q, kv):
        return (kv < 130 * b) | ((q - kv < 420) & (kv - q < 200) & ((q // 7 - kv) % 5 != h))

    return {"score_mod": relative, "mask_mod": sees}


def table_for(backend):
    return {"table": backend.randn(4, 81, dtype=torch.float32)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_functions_and_their_gradients(backend, seed):
    q_len, k_len = [(270, 400), (300, 150)][seed % 2]
    texts, learnt, functions = random_case(seed, backend.device, 2, 2, k_len)
    print(*texts, sep="\n")
    qkv = inputs(backend, q_len, k_len, [64, 128][seed // 2 % 2], heads=(2, 1))
    try:
        check_functions(qkv, functions, learnt)
    except heedful.UnsupportedError as error:
        assert "takes no score_mod" in str(error)
        pytest.skip("hopper leaves so long a function to triton")


@pytest.mark.parametrize("room", [2**25, 2**19, 0])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_learnt_table_and_a_mask_with_any_room_for_its_bits(backend, dim, room, monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(function_summary, "PROGRAMS_PER_PROCESSOR", 1)
    monkeypatch.setattr(function_summary, "room_for_bits", lambda problem: room)
    check_functions(inputs(backend, 700, 901, dim), near_and_far, table_for(backend))


def test_packed_sequences(backend):
    cu_q, cu_k = boundaries(backend, [300, 0, 9, 140]), boundaries(backend, [500, 5, 90, 140])
    qkv = [x[0].transpose(0, 1) for x in inputs(backend, 449, 735, batch=1)]
    check_functions(
        qkv,
        near_and_far,
        table_for(backend),
        lambda *qkv, **o: heedful.varlen_attention(*qkv, cu_q, cu_k, 300, 500, **o),
        lambda *qkv, **o: packed_reference(*qkv, cu_q, cu_k, **o),
    )


def test_beside_a_dense_mask_and_other_options(backend):
    def functions():
        return {
            "score_mod": lambda score, b, h, q, kv: 3 * torch.tanh(score / 3) - (q - kv).abs() / 99,
            "mask_mod": lambda b, h, q, kv: (q + kv) % 3 != 1,
        }

    options = {"mask": backend.randn(200, 330) > -1, "window": (150, 20)}
    check_functions(inputs(backend, 200, 330, 128), functions, {}, **options)


def test_an_index_out_of_range_spoils_only_the_rows_that_need_it(backend):
    qkv, zeros = inputs(backend, 300, 300), backend.tensor([0.0] * 299, torch.bfloat16)
    expected = heedful.attention(*qkv, causal=True)
    for function in (
        {"score_mod": lambda score, b, h, q, kv: score + zeros[(q - kv).abs()]},
        {"mask_mod": lambda b, h, q, kv: zeros[kv] == 0},
    ):
        out = heedful.attention(*qkv, causal=True, **function)
        assert out[:, :, -1].isnan().all()
        torch.testing.assert_close(out[:, :, :-1], expected[:, :, :-1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("size", [128, (48, 80)], ids=str)
def test_a_graph_follows_the_changes_of_a_block_mask(backend, size):
    def sees(b, h, q, kv):
        return (ids[q] == ids[kv]) & (kv <= q)

    def make_mask():
        return create_block_mask(sees, None, None, 600, 600, backend.device, BLOCK_SIZE=size)

    qkv, ids = inputs(backend, 600, 600, heads=(2, 2)), backend.tensor([0] * 400 + [1] * 200)
    mask, graph = make_mask(), torch.cuda.CUDAGraph()
    heedful.flex_attention(*qkv, block_mask=mask)
    with torch.cuda.graph(graph):
        out = heedful.flex_attention(*qkv, block_mask=mask)
    ids[70:] = 1
    for old, new in zip(mask.as_tuple(), make_mask().as_tuple(), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    for found in (out, heedful.flex_attention(*qkv, block_mask=mask)):
        expected = reference(*qkv, mask_mod=sees)[0].to(out.dtype)
        torch.testing.assert_close(found, expected, atol=4e-3, rtol=4e-3)
