"""`score_mod` and `mask_mod` on every back end that takes them, against float64.

HEEDFUL_TEST_SEEDS=300 draws so many random functions.
"""

import math
import os

import pytest
import torch
from mod_cases import check_functions, every_operation, random_case
from support import (
    boundaries,
    check,
    check_cached,
    deterministic,
    filled_cache,
    inputs,
    packed_reference,
)

import heedful
from heedful._backends.common.function_summary import FunctionSummary

SEEDS = int(os.environ.get("HEEDFUL_TEST_SEEDS", "4"))

pytestmark = pytest.mark.parametrize("backend", ["torch", "torch-gpu", "triton"], indirect=True)


def small(backend, q_len, k_len, **sizes):
    return inputs(backend, q_len, k_len, 16, **{"heads": (2, 1), "dtype": backend.finest} | sizes)


def by_all_arguments(table):
    return {
        "score_mod": lambda score, b, h, q, kv: score * table[b, h] + table[h, (q - kv) % 3].sin(),
        "mask_mod": lambda b, h, q, kv: ((q + kv + b) % 5 != h) & (q - kv < 40 + 30 * b),
    }


def table_for(backend):
    return {"table": backend.randn(3, 3, dtype=torch.float32)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_functions_and_their_gradients(backend, seed):
    q_len, k_len = [(70, 100), (64, 130), (3, 200), (80, 50)][seed % 4]
    dtype = backend.finest if seed % 3 else backend.half
    texts, learnt, functions = random_case(seed, backend.device, 2, 2, k_len)
    print(*texts, sep="\n")
    check_functions(small(backend, q_len, k_len, dtype=dtype), functions, learnt)


def test_every_operation_of_the_kernels(backend):
    check_functions(small(backend, 20, 30), every_operation, {"gains": backend.tensor([0.5, 0.9])})


def test_gradients_beside_the_other_options(backend):
    options = {
        "mask": backend.randn(20, 70, dtype=backend.finest),
        "window": (50, 3),
        "softcap": 4.0,
        "alibi": backend.tensor([0.1, 0.02]),
        "sinks": backend.tensor([0.5, -1.0]),
    }
    check_functions(small(backend, 20, 70), by_all_arguments, table_for(backend), **options)


def test_gradients_of_packed_sequences(backend):
    cu_q, cu_k = boundaries(backend, [70, 0, 9]), boundaries(backend, [80, 5, 90])
    qkv = [x[0].transpose(0, 1) for x in small(backend, 81, 175, batch=1)]
    check_functions(
        qkv,
        by_all_arguments,
        table_for(backend),
        lambda *qkv, **o: heedful.varlen_attention(*qkv, cu_q, cu_k, 70, 90, **o),
        lambda *qkv, **o: packed_reference(*qkv, cu_q, cu_k, **o),
    )


@pytest.mark.parametrize("form", [{}, {"page_size": 16, "quant": "int8"}], ids=str)
def test_caches(backend, form):
    cache = filled_cache(backend, [70, 3, 41], 96, heads=1, **form)
    q = backend.randn(3, 2, 3, 64)
    check_cached(q, cache, [3, 1, 2], **by_all_arguments(**table_for(backend)))


def test_a_packed_step_counts_its_own_sequences(backend):
    cache, q = filled_cache(backend, [40, 3, 21], 48, heads=1), backend.randn(3, 2, 2, 64)
    functions = by_all_arguments(**table_for(backend))
    tokens = q.transpose(1, 2).flatten(0, 1)
    found = heedful.varlen_cached_attention(tokens, cache, [0, 2, 4, 6], 2, **functions)
    expected = check_cached(q, cache, **functions).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(found, expected)


def test_a_tree_gives_its_tokens_positions_by_depth(backend):
    cache, q = filled_cache(backend, [20], 32, heads=1), backend.randn(1, 2, 3, 64)
    tree = backend.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]).bool()
    slopes = backend.tensor([0.5, 0.2])
    found = heedful.cached_attention(
        q, cache, tree=tree, score_mod=lambda score, b, h, q, kv: score - slopes[h] * (q - kv)
    )
    torch.testing.assert_close(found, heedful.cached_attention(q, cache, tree=tree, alibi=slopes))


def test_indices(backend):
    qkv, table = small(backend, 5, 50), table_for(backend)
    indices = backend.tensor(torch.rand(2, 1, 5, 50).argsort()[..., :12])
    if backend.name == "triton":  # whose gradients with indices take no functions
        check(*qkv, indices=indices, **by_all_arguments(**table))
    else:
        check_functions(qkv, by_all_arguments, table, indices=indices)


def test_a_table_alone_has_a_gradient(backend):
    qkv, table = small(backend, 20, 30), table_for(backend)["table"].requires_grad_()
    alone = torch.autograd.grad(heedful.attention(*qkv, **by_all_arguments(table)).sum(), table)
    qkv[0].requires_grad_()
    beside = torch.autograd.grad(heedful.attention(*qkv, **by_all_arguments(table)).sum(), table)
    torch.testing.assert_close(alone, beside)
    assert alone[0].abs().sum() > 0.1
    with deterministic():
        out = heedful.attention(*qkv, **by_all_arguments(table))
        if backend.name == "triton":
            with pytest.raises(heedful.UnsupportedError, match=r"no fixed order; torch can serve"):
                out.sum().backward()
        else:
            torch.testing.assert_close(torch.autograd.grad(out.sum(), table), alone)


def test_a_hidden_scores_derivative_may_be_undefined(backend):
    def functions(gains, guard=lambda x: x):
        return {"score_mod": lambda s, b, h, q, kv: s * gains[h] / guard(q - kv + 1).sqrt()}

    def unguarded(*qkv, score_mod, **options):
        return heedful.attention(*qkv, **functions(score_mod.gains), **options)

    def guarded(gains):
        found = functions(gains, lambda x: x.clamp(min=1))
        found["score_mod"].gains = gains
        return found

    gains = {"gains": backend.tensor([1.0, 2.0])}
    check_functions(small(backend, 20, 20), guarded, gains, unguarded, causal=True)


@pytest.mark.parametrize("q_len", [2, 20])
def test_an_index_out_of_range_spoils_only_the_rows_that_need_it(backend, q_len):
    qkv, ones = small(backend, q_len, 30), backend.tensor([1] * 29)
    expected = heedful.attention(*qkv, causal=True)
    for function in (
        {"score_mod": lambda score, b, h, q, kv: score * ones[kv]},
        {"score_mod": lambda score, b, h, q, kv: score + 0 // (kv - 29)},
        {"mask_mod": lambda b, h, q, kv: ones[kv + kv // 29 * 2**40] == 1},
    ):
        out = heedful.attention(*qkv, causal=True, **function)
        assert out[:, :, -1].isnan().all()
        torch.testing.assert_close(out[:, :, :-1], expected[:, :, :-1])
    out = heedful.attention(
        *qkv,
        causal=True,
        score_mod=lambda score, b, h, q, kv: torch.where(kv < 29, score * ones[kv], score),
        mask_mod=lambda b, h, q, kv: (kv >= 29) | (ones[kv] == 1),
    )
    torch.testing.assert_close(out, expected)


def test_integers_are_exact_past_32_bits(backend):
    def hashed(b, h, q, kv):
        return ((q * 70001) * (kv * 90001) + (kv << 33) + 3**h) % 7 < 4

    check(*small(backend, 20, 30), mask_mod=hashed)
    check(*small(backend, 20, 30), mask_mod=lambda b, h, q, kv: (q * 2654435761 + kv) % 7 < 4)


def test_any_number_divides_exactly(backend):
    for start, n in ((0, 1), (-(2**25), 7), (2**25, -3), (2**25, 2**25 + 9), (-9, -16), (5, 64)):

        def by_parts(score, b, h, q, kv, start=start, n=n):
            return score + (kv + start - q) // n % 5 - (kv + start - q) % n % 3

        check(*small(backend, 20, 30), score_mod=by_parts)


def test_bounds_hold_for_lookups_of_any_size(backend):
    for ids in ([7] * 70 + [9] * 80, [2**63 - 1] * 50 + [-(2**63)] * 30 + [2**62] * 70):
        ids = backend.tensor(ids)
        check(*small(backend, 150, 150), mask_mod=lambda b, h, q, kv, x=ids: x[q] - x[kv] <= 0)


def test_empty_tiles_are_skipped(backend, monkeypatch):
    """A value that is NaN would reach every row of a tile that read it."""
    if backend.name == "torch" and backend.device != "cpu":
        pytest.skip("torch skips tiles only on the CPU")
    half, summaries, summarise = 192 if backend.interpreted else 768, [], FunctionSummary.summarise
    q, k, v = small(backend, 2 * half, 2 * half, batch=1, heads=(1, 1))
    ids = backend.tensor([0] * half + [1] * half)
    monkeypatch.setattr(
        FunctionSummary, "summarise", lambda *x: summaries.append(summarise(*x)) or summaries[-1]
    )
    v[:, :, :64] = math.nan
    out = heedful.attention(q, k, v, mask_mod=lambda b, h, q, kv: (ids[q] == ids[kv]) & (q >= kv))
    assert out[:, :, half + 64 :].isfinite().all()
    if backend.interpreted:  # the last tile lists blocks 3 and 4 as full, and 5 as mixed
        assert summaries[0][0, 0, -1, 1:7:2].tolist() == [6, 8, 11]
