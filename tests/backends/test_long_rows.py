"""Rows so long that the kernels walk them in segments. Lowered limits show that at small sizes."""

import pytest
import torch
from conftest import HAS_GPU
from support import (
    EVERYTHING,
    OPTIONS,
    boundaries,
    check,
    check_cached,
    check_gradients,
    check_packed,
    deterministic,
    filled_cache,
    gradients_of,
    inputs,
    make_options,
)

import heedful
from heedful._backends.common import segments
from heedful._runtime import launcher
from heedful._tools.bench.cases import Case
from heedful._tools.bench.suites import SUITES

pytestmark = pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
# On a GPU each set of options is a compilation.
NAMES = [("causal",), EVERYTHING] + [(x,) for x in OPTIONS if not HAS_GPU and x != "causal"]


@pytest.fixture
def short_segments(backend, monkeypatch):
    """Gives the number of keys that makes three of them."""
    chain = 64 if backend.interpreted else 256
    monkeypatch.setattr(segments, "LONGEST_CHAIN", dict.fromkeys(segments.LONGEST_CHAIN, chain))
    monkeypatch.setattr("heedful._dispatch.plans._plans", {})
    return 3 * chain - 10


@pytest.mark.parametrize("names", NAMES, ids=["-".join(x) for x in NAMES])
def test_options_in_segments(backend, short_segments, names):
    q_len, k_len = short_segments // 2, short_segments
    tensors = inputs(backend, q_len, k_len, heads=(2, 1), batch=1)
    options = make_options(names, backend, 1, 2, q_len, k_len)
    with launcher.watching(run=True) as launches:
        check(*tensors, **options)
    assert "causal-window" in names or "join_segment" in {x.kernel.name for x, _ in launches}
    check_gradients(*tensors, with_lse=True, **options)


def test_deterministic_gradients_in_segments(backend, short_segments):
    with deterministic():
        check_gradients(
            *inputs(backend, short_segments, short_segments, heads=(2, 1), batch=1), causal=True
        )


def test_packed_sequences_in_segments(backend, short_segments, monkeypatch):
    lengths = [short_segments, 0, 5, short_segments // 2]
    tensors, cu = backend.randn(3, sum(lengths) + 3, 1, 64), boundaries(backend, lengths, 1)
    out = check_packed(*tensors, cu, cu, causal=True)
    check_gradients(*tensors, (cu, cu), causal=True)
    # The stated maximum sets the number of segments, but no step is left out.
    monkeypatch.setattr("heedful._ops.value_checks.check_boundaries", lambda *_: None)
    understated = heedful.varlen_attention(*tensors, cu, cu, *[lengths[3]] * 2, causal=True)
    torch.testing.assert_close(understated, out, atol=1e-3, rtol=1e-3)


def test_dropout_keeps_the_same_weights_in_segments(backend, short_segments, monkeypatch):
    tensors = inputs(backend, short_segments // 2, short_segments, heads=(1, 1), batch=1)

    def run(*given):
        torch.manual_seed(1)
        return heedful.attention(*given, dropout=0.3, return_lse=True)

    in_segments = gradients_of(run, tensors, {}, (tensors[0], None))
    monkeypatch.setattr(segments, "LONGEST_CHAIN", {})
    heedful._dispatch.plans.forget_plans()
    whole = gradients_of(run, tensors, {}, (tensors[0], None))
    torch.testing.assert_close(in_segments, whole, atol=2e-3, rtol=2e-3)


def test_unusual_values_in_segments(backend, short_segments):
    q, k, v = inputs(backend, 70, short_segments, heads=(1, 1), batch=1)
    mask = torch.zeros(70, short_segments, device=backend.device)
    mask[0] = -torch.inf
    mask[1, :-1] = -torch.inf
    mask[2, 1:] = -torch.inf
    mask[3] = torch.finfo(torch.float32).min
    mask[4, 70] = 3e4
    mask[5, 70] = torch.nan
    out = heedful.attention(q, k, v, mask=mask)[0, 0]
    assert not out[0].any() and out[5].isnan().all() and out[6:].isfinite().all()
    assert torch.equal(out[[1, 2, 4]], v[0, 0, [-1, 0, 70]])
    torch.testing.assert_close(out[3], v[0, 0].float().mean(0).half(), atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not HAS_GPU, reason="only the Hopper forward kernel reads a cache")
def test_a_cache_in_segments(backend, short_segments):
    cache = filled_cache(backend, [short_segments, 130, 300], short_segments)
    check_cached(backend.randn(3, 24, 128, 64), cache)


def test_float32_in_segments(backend, short_segments):
    if backend.name == "hopper":
        pytest.skip("it takes 16 bits")
    tensors = inputs(backend, 40, short_segments, heads=(2, 1), batch=1, dtype=torch.float32)
    check(*tensors, causal=True)
    check_gradients(*tensors, causal=True)


def test_no_case_of_the_suites_is_cut(backend):
    cases = [x for suite in SUITES.values() for section in suite for x in section.cases]
    for case in (x for x in cases if isinstance(x, Case)):
        assert case.length**1.5 <= min(segments.TRAINING_BUDGET.values())
        assert case.length * case.heads // case.kv_heads <= segments.LONGEST_CHAIN[torch.float16]


@pytest.mark.skipif(not HAS_GPU, reason="only tensor cores round their sums towards zero")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_million_keys_whose_values_have_mean_one(backend, dtype):
    q, k, v = inputs(backend, 128, 2**20, heads=(1, 1), batch=1, dtype=dtype)
    check(q, k, v + 1)
    check_gradients(q, k, v + 1)
