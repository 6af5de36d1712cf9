"""`heedful.compat.executorch`, against float64 and against ExecuTorch's own operators."""

import inspect
import math

import pytest
import torch
from compat_cases import DIALOGUES, assert_matches_formula
from conftest import import_executorch, skip_if_refused

from heedful.compat import executorch


@pytest.fixture(scope="module")
def llama():
    """The real operators."""
    import_executorch("extension.llm.custom_ops.custom_ops")
    return torch.ops.llama


def assert_like_theirs(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


def int8_tensors(*shape):
    """Codes, zero points and scales."""
    codes, zero_points = (
        torch.randint(-128, 128, size, dtype=torch.int8) for size in (shape, (*shape[:3], 1))
    )
    return codes, zero_points, (torch.rand(*shape[:3], 1) + 0.5) / 100


@pytest.mark.parametrize("name", executorch.__all__)
def test_arguments_are_the_real_ones(llama, name):
    real = getattr(llama, name).default._schema.arguments
    ours = inspect.signature(getattr(executorch, name)).parameters.values()
    assert [(x.name, x.default) for x in ours] == [
        (x.name, x.default_value if x.has_default_value() else inspect.Parameter.empty)
        for x in real
    ]


@pytest.mark.parametrize(("dim", "heads", "kv_heads", "steps"), DIALOGUES)
def test_dialogues_match_the_real_operator(llama, dim, heads, kv_heads, steps):
    ours, theirs = torch.zeros(2, 2, 2, 200, kv_heads, dim)
    start = 0
    for tokens in steps:
        q, (k, v) = torch.randn(2, tokens, heads, dim), torch.randn(2, 2, tokens, kv_heads, dim)
        assert_like_theirs(
            executorch.sdpa_with_kv_cache(q, k, v, *ours, start, tokens, is_causal=True),
            llama.sdpa_with_kv_cache(q, k, v, *theirs, start, tokens, is_causal=True),
        )
        start += tokens
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("dim", "heads", "kv_heads", "steps"), DIALOGUES)
def test_fused_and_decomposed_dialogues(backend, dim, heads, kv_heads, steps):
    fused, apart = backend.randn(2, 2, 1, 200, kv_heads, dim).fill_(math.nan)
    stop = 0
    for tokens in steps:
        q, (k, v) = backend.randn(1, tokens, heads, dim), backend.randn(2, 1, tokens, kv_heads, dim)
        start, stop = stop, stop + tokens
        with skip_if_refused():
            out = executorch.sdpa_with_kv_cache(q, k, v, *fused, start, tokens, None, 0.0, True)
        executorch.update_cache(k, apart[0], start)
        executorch.update_cache(v, apart[1], start)
        assert torch.equal(out, executorch.custom_sdpa(q, *apart, start, is_causal=True))
        assert_matches_formula(out, q, *apart[:, :, :stop], causal=True)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("case", ["full", "causal", "scale", "mask"])
def test_custom_sdpa_matches_the_real_operator(llama, case, tokens):
    q, (k, v) = torch.randn(2, tokens, 4, 16), torch.randn(2, 2, 40, 2, 16)
    mask = torch.randn(tokens, 40).masked_fill(torch.rand(tokens, 40) < 0.3, -math.inf)
    options = {"causal": {"is_causal": True}, "scale": {"scale": 0.9}, "mask": {"attn_mask": mask}}
    arguments, given = (q, k, v, 11), options.get(case, {})
    assert_like_theirs(
        executorch.custom_sdpa(*arguments, **given), llama.custom_sdpa(*arguments, **given)
    )


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("case", ["causal", "mask"])
def test_quantized_matches_the_real_operator(llama, case, heads_first):
    sides = [
        int8_tensors(*((2, heads, tokens) if heads_first else (2, tokens, heads)), 32)
        for tokens, heads in ((3, 4), (40, 2), (40, 2))
    ]
    arguments = (
        *(side[0] for side in sides), 11, torch.randn(3, 40) if case == "mask" else None, 0.0,
        case == "causal", None, *(x for side in sides for x in side[1:]), heads_first,
    )  # fmt: skip
    assert_like_theirs(
        executorch.custom_quantized_sdpa(*arguments), llama.custom_quantized_sdpa(*arguments)
    )


@pytest.mark.parametrize(("tokens", "dim"), [(1, 64), (30, 64), (2, 7)])
def test_quantized_matches_its_formula(backend, tokens, dim):
    sides = [
        [backend.tensor(x) for x in int8_tensors(2, length, heads, dim)]
        for length, heads in ((tokens, 4), (600, 2), (600, 2))
    ]
    factors = [x for side in sides for x in side[1:]]
    with skip_if_refused():
        out = executorch.custom_quantized_sdpa(
            *(side[0] for side in sides), 500, None, 0.0, True, None, *factors
        )
    q, k, v = ((codes.float() - zero_points) * scales for codes, zero_points, scales in sides)
    assert_matches_formula(out, q, k[:, : 500 + tokens], v[:, : 500 + tokens], causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_updates_match_the_real_operators(llama, dtype):
    ours, theirs = torch.zeros(2, 2, 9, 2, 4, dtype=dtype)
    first, second = torch.randint(100, (2, 2, 4, 2, 4)).to(dtype)
    indices = torch.tensor([[8, 0, 8, 3], [1, 1, 1, 2]])
    for library, cache in ((executorch, ours), (llama, theirs)):
        assert library.update_cache(first, cache, 5).shape == (1,)
        assert library.update_cache_with_indices(second, cache, 0, indices).shape == (1,)
    assert torch.equal(ours, theirs)


def test_refused_calls_write_nothing():
    caches, (q, k, v) = torch.zeros(2, 1, 8, 2, 4), torch.ones(3, 1, 3, 2, 4)
    fused, scattered = executorch.sdpa_with_kv_cache, executorch.update_cache_with_indices
    for call, arguments, message in [
        (fused, (q, k, v, *caches, 6, 3), "start_pos: expected room"),
        (fused, (q, k, v, *caches, -1, 3), "start_pos"),
        (fused, (q, k, v.half(), *caches, 0, 3), "value: expected torch.float32"),
        (fused, (q[..., :2], k, v, *caches, 0, 3), "k: "),
        (fused, (q, k, v, *caches, 0, 3, torch.zeros(3, 3)), "attn_mask: expected shape"),
        (fused, (q, k, v, *caches, 0, 3, torch.zeros(3, 8), 0.0, True), "is_causal"),
        (fused, (q, k, v, *caches, 0, 3, None, 0.5), "drpout_p"),
        (scattered, (k, caches[0], 0, torch.tensor([[0, 8, 1]])), "indices: .* found 8"),
        (executorch.custom_quantized_sdpa, (q.char(), k.char(), v.char(), 0), "q_scales"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(*arguments)
    assert not caches.any()
