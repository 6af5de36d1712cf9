"""Top-k attention, on every back end."""

import math

import pytest
import torch
from conftest import skip_if_refused
from support import (
    EVERYTHING,
    assert_close,
    boundaries,
    check,
    check_gradients,
    check_packed,
    deterministic,
    filled_cache,
    inputs,
    make_options,
    ramp,
)

import heedful
from heedful._spec.reference import reference


def drawn(backend, *shape, stop):
    """With repeats, and with -1."""
    return backend.tensor(torch.randint(-1, stop, shape))


@pytest.mark.parametrize(
    ("index_heads", "index_block", "chosen"), [(1, 1, 90), (2, 1, 5), (2, 24, 3)]
)
def test_by_token_and_by_block(backend, index_heads, index_block, chosen):
    q, k, v = inputs(backend, 5, 130, 32, 24, (6, 2))
    indices = drawn(backend, 2, index_heads, 5, chosen, stop=-(-130 // index_block))
    with skip_if_refused():
        check(q, k, v, indices=indices.int(), index_block=index_block)
        check_gradients(
            q, k, v, with_lse=True, indices=indices, index_block=index_block, causal=True
        )


def test_with_every_other_option(backend):
    q, k, v = inputs(backend, 6, 150, 16, batch=1)
    options = make_options(EVERYTHING, backend, 1, 4, 6, 150)
    options["indices"] = drawn(backend, 1, 2, 6, 100, stop=150)
    with skip_if_refused():
        check(q, k, v, **options)
    ours = heedful.attention_weights(q, k, **options).double() @ v.double().repeat_interleave(2, 1)
    torch.testing.assert_close(ours, reference(q, k, v, **options)[0], atol=3e-3, rtol=0)
    sinks = {name: options[name] for name in ("indices", "sinks", "softcap", "window", "causal")}
    check_gradients(q, k, v, with_lse=True, **sinks)
    with skip_if_refused():
        check_gradients(q, k, v, with_lse=True, **options)


def test_a_repeated_key_counts_twice_and_none_gives_zeros(backend):
    q, k, v = ramp(backend, 2, 10)
    with skip_if_refused():
        out = heedful.attention(q, k, v, indices=backend.tensor([[[[9, 0, 9], [-1, -1, -1]]]]))
    torch.testing.assert_close(out[0, 0, :, 0].tolist(), [6.0, 0.0])
    assert not heedful.attention(
        q, k, v, indices=backend.tensor(torch.zeros(1, 1, 2, 0).int())
    ).any()


def test_packed(backend):
    q, k, v = (backend.randn(n, heads, 16) for n, heads in ((9, 4), (100, 2), (100, 2)))
    edges = boundaries(backend, [3, 0, 4], 1), boundaries(backend, [20, 5, 70], 2)
    indices = torch.cat([drawn(backend, 4, 2, 12, stop=20), drawn(backend, 5, 2, 12, stop=70)])
    options = {"indices": indices, "sinks": backend.randn(4)}
    with skip_if_refused():
        check_packed(q, k, v, *edges, **options)
    check_gradients(q, k, v, edges, with_lse=True, **options)


@pytest.mark.parametrize("form", [{}, {"quant": "int4", "page_size": 8}], ids=str)
def test_cached_and_in_a_packed_step(backend, form):
    cache = filled_cache(backend, [300, 40], 300, **form)
    q, indices = backend.randn(2, 4, 2, 64), drawn(backend, 2, 2, 2, 200, stop=40)
    indices[0] = drawn(backend, 2, 2, 200, stop=300)
    with skip_if_refused():
        out = heedful.cached_attention(q, cache, indices=indices)
    tokens, named = (x.transpose(1, 2).flatten(0, 1) for x in (q, indices))
    packed = heedful.varlen_cached_attention(tokens, cache, [0, 2, 4], 2, indices=named)
    for row, length in enumerate([300, 40]):
        own = q[row, None], *(x[row, None, :, :length] for x in cache.dequantize())
        options = {"indices": indices[row, None], "causal": True}
        truths = [reference(*own, dtype=x, **options)[0] for x in (torch.float64, q.dtype)]
        assert_close(out[row, None], *truths)
        assert_close(packed[2 * row : 2 * row + 2].transpose(0, 1)[None], *truths)


@pytest.mark.parametrize("wrong", [20, -2, 2**40])
def test_an_index_out_of_range(backend, wrong, monkeypatch):
    q, k, v = (x.requires_grad_() for x in inputs(backend, 3, 20, 16, batch=1))
    cache, indices = filled_cache(backend, [20], 64, 16), drawn(backend, 1, 1, 3, 4, stop=20)
    indices[0, 0, 1, 2] = wrong
    calls = (
        lambda: heedful.attention(q, k, v, indices=indices),
        lambda: heedful.cached_attention(q.detach(), cache, indices=indices),
    )
    for call in calls if not q.is_cuda else ():
        with (
            skip_if_refused(),
            pytest.raises(ValueError, match=f"indices: .* 20 keys, found {wrong}"),
        ):
            call()
    monkeypatch.setattr("heedful._ops.value_checks.is_readable", lambda _: False)
    with skip_if_refused():
        outs = [call() for call in calls]
    for x in (*outs, *torch.autograd.grad(outs[0], q, torch.ones_like(outs[0]))):
        assert x[:, :, 1].isnan().all() and not x[:, :, ::2].isnan().any()


def test_keys_that_are_not_chosen_are_not_read(backend):
    q, k, v = inputs(backend, 2, 40, 16)
    indices = drawn(backend, 2, 1, 2, 8, stop=20) * 2 + 1
    with skip_if_refused():
        expected = heedful.attention(q, k, v, indices=indices)
    k[:, :, ::2] = v[:, :, ::2] = math.nan
    assert torch.equal(heedful.attention(q, k, v, indices=indices), expected)


def test_deterministic_gradients():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (x.to(device) for x in torch.randn(3, 1, 2, 50, 16))
    indices, found = torch.randint(4, (1, 1, 50, 30), device=device), []
    with deterministic():
        for _ in range(2):
            torch.manual_seed(0)
            found.append(check_gradients(q, k, v, indices=indices))
    assert all(torch.equal(found[0][name], found[1][name]) for name in "qkv")


def test_deterministic_gradients_in_16_bits(backend):
    q, k, v = inputs(backend, 9, 50, 24, 16)
    indices, found = drawn(backend, 2, 1, 9, 30, stop=4), []
    with deterministic(), skip_if_refused():
        for _ in range(2):
            torch.manual_seed(0)
            found.append(check_gradients(q, k, v, indices=indices))
    assert all(torch.equal(found[0][name], found[1][name]) for name in "qkv")


def test_dropout_keeps_what_it_keeps_under_a_mask():
    q, k, v = torch.randn(3, 2, 2, 6, 8, dtype=torch.float64)
    indices = torch.rand(2, 2, 6, 6).argsort(3)[..., :3]
    found = []
    for option in (
        {"indices": indices},
        {"mask": torch.zeros(2, 2, 6, 6).bool().scatter(3, indices, True)},
    ):
        torch.manual_seed(1)
        out = heedful.attention(q, k.requires_grad_(), v, dropout=0.4, **option)
        found.append((out, *torch.autograd.grad(out.square().sum(), k)))
    torch.testing.assert_close(*found)


def test_with_a_score_function_in_a_tree(backend):
    def by_distance(score, b, h, q_idx, kv_idx):
        return score - (q_idx - kv_idx) * (b + h) / 8

    cache, q = filled_cache(backend, [70, 70], 80), backend.randn(2, 4, 3, 64)
    tree = backend.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]).bool()
    indices = backend.tensor([69, 68, 3, 67, -1]).expand(2, 1, 3, 5)
    with skip_if_refused():
        out = heedful.cached_attention(q, cache, indices=indices, tree=tree, score_mod=by_distance)
    branch = [x[:, :, [*range(68), 69]] for x in cache.dequantize()]
    options = {"indices": backend.tensor([68, 3, 67]).expand(2, 1, 1, 3), "score_mod": by_distance}
    truths = (
        reference(q[:, :, 2:], *branch, dtype=x, **options)[0] for x in (torch.float64, q.dtype)
    )
    assert_close(out[:, :, 2:], *truths)


@pytest.mark.parametrize("gain", [1, 20])
def test_gradients_of_many_heads(backend, gain, monkeypatch):
    monkeypatch.setattr("heedful._backends.triton.by_products.CHUNK_BYTES", 2**17)
    q, k, v = (backend.randn(n, heads, 72) for n, heads in ((9, 40), (100, 2), (100, 2)))
    edges = boundaries(backend, [3, 0, 4], 1), boundaries(backend, [20, 5, 70], 2)
    indices = torch.cat([drawn(backend, 4, 2, 140, stop=20), drawn(backend, 5, 2, 140, stop=70)])
    options = {"indices": indices, "sinks": backend.randn(40), "causal": True}
    with skip_if_refused():
        check_gradients(q * gain, k, v[..., :40], edges, with_lse=True, **options)


@pytest.mark.parametrize(
    ("index_block", "heads", "packed"), [(64, 32, False), (128, 6, True), (40, 2, False)]
)
def test_wide_blocks(backend, index_block, heads, packed, monkeypatch):
    monkeypatch.setattr("heedful._backends.triton.by_blocks.BIN_ROWS", 64)
    q, k, v = inputs(backend, 30, 300, 80, 64, (heads, 2), batch=1)
    indices = drawn(backend, 1, 2, 30, 3, stop=256 // index_block)
    options = {"indices": indices, "index_block": index_block, "sinks": backend.randn(heads)}
    options |= {"causal": True, "window": (200, 0)}
    if packed:
        q, k, v, options["indices"] = (x[0].transpose(0, 1) for x in (q, k, v, indices))
        edges = boundaries(backend, [20, 0, 8], 1), boundaries(backend, [130, 5, 160], 2)
    with skip_if_refused():
        check_packed(q, k, v, *edges, **options) if packed else check(q, k, v, **options)
        check_gradients(q, k, v, edges if packed else (), with_lse=True, **options)
