"""Which run a change in latency is laid to."""

import random

import pytest
from conftest import require_module

FLAT = [1] * 8


@pytest.fixture
def find_steps():
    require_module("scipy")
    from heedful._tools.results import history

    return history.find_steps


@pytest.mark.parametrize(
    ("latencies", "steps"),
    [
        ([*FLAT, 2], [(8, False)]),
        ([*FLAT, 2, 2], [(8, False)]),
        ([*FLAT, 1.06, 1.06], [(8, False)]),
        ([*FLAT, 2, 2, 2], [(8, True)]),
        ([*FLAT, 2, 4], [(8, False), (9, False)]),
        ([*FLAT, 2, 4, 4, 4], [(8, True), (9, True)]),
        ([*FLAT, 2, 1, 2], [(10, False)]),
        ([*FLAT, 2, 1], []),
        ([*FLAT, 2, 2, 1], []),
        ([*FLAT, 1.06, 1.06, *FLAT], []),
        ([1.06, 1.06, *FLAT], []),
        ([1, 1, 1, 2], [(3, False)]),
        ([1, 1, 2], []),
    ],
    ids=str,
)
def test_steps_and_blips(find_steps, latencies, steps):
    assert [(x.position, x.is_confirmed) for x in find_steps(latencies)] == steps


@pytest.mark.parametrize("newest", [1, 2, 3])
def test_in_noise_a_late_step_is_laid_to_its_own_run(find_steps, newest):
    noise = random.Random(newest)
    for _ in range(50):
        latencies = [x * noise.gauss(1, 0.01) for x in [1] * 12 + [1.12] * newest]
        assert [x.position for x in find_steps(latencies)] == [12]
