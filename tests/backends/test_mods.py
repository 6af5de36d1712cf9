"""`score_mod` and `mask_mod` on every back end that takes them, against float64."""

import os

import pytest
from mod_cases import check_functions, random_case
from support import inputs

SEEDS = int(os.environ.get("HEEDFUL_TEST_SEEDS", "6"))


pytestmark = pytest.mark.parametrize("backend", ["torch", "torch-gpu", "triton"], indirect=True)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_functions_and_their_gradients(backend, seed):
    q_len, k_len = [(70, 150), (130, 130), (3, 200), (140, 66)][seed % 4]
    dtype = backend.finest if seed % 3 else backend.half
    texts, learnt, functions = random_case(seed, backend.device, 2, 2, k_len)
    print(*texts, sep="\n")
    qkv = inputs(backend, q_len, k_len, 16, heads=(2, 1), dtype=dtype)
    check_functions(qkv, functions, learnt)
