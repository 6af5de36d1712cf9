"""Rotary embedding, as the keys that `flash_attn_with_kvcache` writes show it."""

import random

import pytest
import torch
from compat_cases import check_rotation
from support import LAYOUTS


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_and_layout(backend, seed):
    chance = random.Random(seed)
    dim = chance.choice([8, 40, 64, 96])
    pairs = chance.choice([1, dim // 4, dim // 2 - 1, dim // 2])
    layout = list(LAYOUTS.values())[seed]
    check_rotation(backend, dim, pairs, chance.choice([1, 9]), seed % 2 == 0, layout)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [17, 32, 41])
def test_prompts_whose_heads_or_tokens_are_adjacent(backend, tokens, interleaved):
    for layout in (lambda x: x, LAYOUTS["tokens-first"]):
        check_rotation(backend, 128, 64, tokens, interleaved, layout)


@pytest.mark.parametrize("interleaved", [False, True])
def test_positions_that_the_tables_lack_give_nan(backend, interleaved):
    x, firsts = backend.randn(3, 2, 3, 16), backend.tensor([-1, 3, 7])
    out = torch.ops.heedful.rotate(x, *backend.randn(2, 9, 4), firsts, 1, interleaved, backend.name)
    lacking = backend.tensor([[1, 0, 0], [0, 0, 0], [0, 0, 1]], torch.bool)
    assert torch.equal(out[..., :8].isnan(), lacking[:, None, :, None].expand(3, 2, 3, 8))
    assert torch.equal(out[..., 8:], x[..., 8:])


def test_the_operator_follows_its_fake(backend):
    x, firsts = backend.randn(2, 3, 4, 16).transpose(1, 2), backend.tensor([1, 0])
    arguments = (x, *backend.randn(2, 9, 4), firsts, 1, True, backend.name)
    assert set(torch.library.opcheck(torch.ops.heedful.rotate, arguments).values()) == {"SUCCESS"}
