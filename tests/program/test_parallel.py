"""DTensor, tensor parallelism, FSDP2 and PyTorch's context parallelism, on four gloo ranks."""

import parallel_ranks
import pytest
import torch
from parallel_ranks import OURS, PYTORCHS, outcome

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(parallel_ranks.main, (4, folder), nprocs=4)
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("name", OURS)
def test_we_serve_both_passes_and_match_one_process(ranks, name):
    expected = outcome(OURS[name], None)
    for results in ranks:
        found, kinds_served, missed = results[name]
        assert not isinstance(found, str), found
        torch.testing.assert_close(found, expected)
        assert (kinds_served, missed) == (2, [])


@pytest.mark.parametrize("name", PYTORCHS)
def test_other_placements_end_as_they_do_without_us(ranks, name):
    for results in ranks:
        found, kinds_served, missed, expected = results[name]
        assert kinds_served == 0
        if isinstance(expected, str):
            assert found == expected
        else:
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
            assert PYTORCHS[name][1] in missed[0]
