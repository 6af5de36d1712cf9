"""The CPU's tiled passes, with tiles so small that every way of cutting a call occurs."""

import functools
import math
import random

import pytest
import torch
from conftest import BACKENDS
from support import LAYOUTS, OPTIONS, check_gradients, gradients_of, inputs, make_options

import heedful
from heedful._backends.torch import cpu, tiles

CPU = BACKENDS["torch"]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    def shrink(entries):
        monkeypatch.setattr(tiles, "_budget", lambda: entries)

    monkeypatch.setattr(tiles, "FEWEST_ROWS", 16)
    monkeypatch.setattr(tiles, "FEWEST_SCORES", 0)
    monkeypatch.setattr(cpu, "SCORES_WORTH_SKIPPING", 2**12)
    monkeypatch.setattr(cpu, "BIAS_ENTRIES", 2**14)
    shrink(2**11)
    with heedful.use_backend("torch"):
        yield shrink


@pytest.mark.parametrize("seed", range(60))
def test_gradients_however_a_call_is_cut(small_tiles, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    small_tiles(2 ** chance.choice([10, 13, 15, 17]))
    batch, heads = chance.choice([1, 2, 5]), chance.choice([(1, 1), (3, 3), (4, 2), (6, 1)])
    q_len, k_len = (chance.choice([1, 7, 40, 150]) for _ in range(2))
    dtype = chance.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    qkv = inputs(CPU, q_len, k_len, 24, chance.choice([24, 8]), heads, batch, dtype)
    names = chance.sample(sorted(set(OPTIONS) - {"softcap", "sinks", "alibi", "alibi-by-item"}), 2)
    options = make_options(names, CPU, batch, heads[0], q_len, k_len)
    layout = LAYOUTS[chance.choice(sorted(LAYOUTS))]
    check_gradients(*map(layout, qkv), with_lse=seed % 3 == 0, **options)


@pytest.mark.parametrize("names", [(), ("causal",), ("key-mask",), ("bias", "window")])
def test_dropout_keeps_the_weights_that_the_formula_keeps(monkeypatch, names):
    qkv = inputs(CPU, 70, 90, 16, heads=(4, 2), batch=3, dtype=torch.float64)
    options = make_options(names, CPU, 3, 4, 70, 90)
    cotangents = torch.randn_like(qkv[0]), torch.randn(3, 4, 70)

    def attend(*tensors, **given):
        torch.manual_seed(1)
        return heedful.attention(*tensors, dropout=0.3, return_lse=True, **given)

    def both_passes():
        return attend(*qkv, **options), gradients_of(attend, qkv, options, cotangents)

    tiled = both_passes()
    monkeypatch.setattr(tiles, "serves", lambda *_: False)
    torch.testing.assert_close(tiled, both_passes())


def test_a_nan_key_that_a_bias_hides_leaves_the_values_gradient_right():
    q, k, v = inputs(CPU, 40, 40, 16, dtype=torch.float32)
    mask = torch.zeros(40).index_fill(0, torch.tensor(20), -math.inf)
    found = []
    for hidden in (0.0, math.nan):
        k[:, :, 20] = hidden
        out = heedful.attention(q, k, v.requires_grad_(), mask=mask)
        found += torch.autograd.grad(out.sum(), v)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e4])
@pytest.mark.parametrize("case", ["padding", "a row of padding", "a key that outweighs it"])
def test_a_very_low_bias_is_skipped_only_where_its_weights_are_zero(monkeypatch, lowest, case):
    q, k, v = inputs(CPU, 70, 90, 16, dtype=torch.float64, batch=2)
    mask = torch.zeros(2, 1, 70, 90, dtype=torch.float64)
    mask[..., 50:] = lowest
    if case == "a row of padding":
        mask[1, :, 5] = lowest
    elif case == "a key that outweighs it":
        k[:, :, 80] = -2 * lowest
    attend = functools.partial(heedful.attention, return_lse=True)
    arguments = attend, (q, k, v), {"mask": mask}, (torch.randn_like(q), None)
    tiled = gradients_of(*arguments)
    assert bool(tiled["v"][:, :, 50:].any()) == (case != "padding")
    monkeypatch.setattr(tiles, "serves", lambda *_: False)
    torch.testing.assert_close(tiled["v"], gradients_of(*arguments)["v"])


def test_a_mask_function_that_differs_by_item_and_head():
    qkv = inputs(CPU, 70, 90, 16, heads=(4, 2), batch=3, dtype=torch.float32)
    limits = torch.tensor([20.0, 90.0, 55.0])
    check_gradients(*qkv, mask_mod=lambda b, h, row, key: (key < limits[b]) & (key + h <= row))
