"""context_parallel_attention on 2 and 4 gloo ranks over loopback, against one process."""

import itertools
import random
import re

import distributed_ranks
import pytest
import torch
from distributed_ranks import CASES, CAUSAL, LENGTH, MISTAKES, SLOPES, Case, differentiate
from support import assert_close

from heedful._context_parallel.schedule import Outline, Sight, make_schedule
from heedful._spec.eight_bit_error import BARS, relative_error
from heedful._spec.reference import reference
from heedful.distributed import context_parallel_attention


def spawn(size, folder):
    """A function from a name to what each rank recorded under it."""
    torch.multiprocessing.spawn(distributed_ranks.main, (size, folder), nprocs=size)
    by_rank = [torch.load(folder / f"{rank}.pt") for rank in range(size)]
    return lambda name: [recorded[name] for recorded in by_rank]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return spawn(2, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    return spawn(4, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(params=["two_ranks", "four_ranks"])
def results(request):
    return request.getfixturevalue(request.param)


def joined(by_rank):
    return {
        name: sum(shares) if name in ("alibi", "sinks") else torch.cat(shares, 2)
        for name in by_rank[0]
        for shares in [[results[name] for results in by_rank]]
    }


def in_one_process(case, dtype=torch.float64):
    def attend(return_lse, **given):
        out, lse = reference(**given, dtype=dtype)
        return (out, lse) if return_lse else out

    return differentiate(attend, case)


def assert_exact(by_rank, case):
    torch.testing.assert_close(joined(by_rank), in_one_process(case), atol=1e-11, rtol=1e-11)
    lengths = [tokens.stop - tokens.start for tokens in case.slices(len(by_rank))]
    assert [results["out"].shape[2] for results in by_rank] == lengths


def assert_as_good_as_pytorch(by_rank, case):
    truth, plain = in_one_process(case), in_one_process(case, case.dtype)
    for name, result in joined(by_rank).items():
        if name in ("alibi", "sinks"):
            torch.testing.assert_close(result, truth[name], atol=1e-4, rtol=1e-4)
        else:
            assert_close(result, truth[name].double(), plain[name])


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(results, name):
    judge = assert_exact if CASES[name].dtype == torch.float64 else assert_as_good_as_pytorch
    judge(results(name), CASES[name])


@pytest.mark.parametrize("precision", BARS)
def test_eight_bit_products(results, precision):
    q, k, v, out = joined(results(precision)).values()
    error = relative_error(out, reference(q, k, v, causal=True)[0])
    assert BARS[precision] / 4 < error <= BARS[precision]


def test_the_output_is_laid_out_like_q(results):
    for name in ("plain", "causal"):
        assert all(x["out"].transpose(1, 2).is_contiguous() for x in results(name))


def test_subgroups_also_of_one_rank(results):
    by_rank, outsiders = zip(*results("subgroups"), strict=True)
    assert_exact(by_rank[::2], CASES["everything"])
    assert_exact(by_rank[1::2], CAUSAL)
    assert all(x.startswith("ValueError: group: expected one that holds") for x in outsiders)


def test_every_rank_raises(results):
    expected = {name: message for name, (_, message) in MISTAKES.items()} | {
        "back end": "UnsupportedError: back end hopper",
        "double backward": "UnsupportedError: .* has no double backward",
        "vmap": "UnsupportedError: .* neither torch.func",
    }
    by_rank = results("refusals")
    for errors, (name, message) in itertools.product(by_rank, expected.items()):
        assert re.match(message, errors[name])
    assert f"on rank {len(by_rank) - 1}" in by_rank[0]["mask"]


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group"):
        context_parallel_attention(*torch.ones(3, 1, 1, 4, 8))


def test_dropout_is_replayed_and_repeats_no_pattern(results):
    kept, by_rank = zip(*results("dropout"), strict=True)
    kept = torch.cat(kept, 2)
    assert kept.sum() / torch.ones_like(kept).tril().sum() == pytest.approx(0.75, abs=0.02)
    side = LENGTH // (2 * len(by_rank))
    blocks = kept.unfold(2, side, side).unfold(3, side, side).movedim((2, 3), (0, 1))
    visible = blocks[tuple(torch.tril_indices(*blocks.shape[:2]))]
    assert len(visible.unique(dim=0)) == len(visible)

    def attend(q, k, v, return_lse, **options):
        weights, lse = reference(q, k, torch.eye(LENGTH).expand(2, 2, -1, -1), **options)
        return (weights * kept / 0.75) @ v.repeat_interleave(2, 1), lse

    truth = differentiate(attend, Case({"causal": True, "alibi": SLOPES}))
    torch.testing.assert_close(joined(by_rank), truth)


def test_autocast(results):
    cast, explicit = joined(results("autocast")), joined(results("bfloat16"))
    assert (cast["out"].dtype, cast["k"].dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(cast, explicit, atol=0, rtol=0, check_dtype=False)


def test_huge_scores_and_nan(results):
    out = torch.cat(results("extreme"), 2)
    expected = torch.ones_like(out)
    expected[1, 0, 20:] = torch.nan
    torch.testing.assert_close(out, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["checkpointed", "compiled"])
def test_under_checkpointing_and_compilation(two_ranks, name):
    assert_exact(two_ranks(name), CAUSAL)


def test_on_triton(two_ranks):
    by_rank = two_ranks("triton")
    if str(by_rank[0]).startswith("UnsupportedError"):
        pytest.skip("triton serves these CPU ranks only in its interpreter")
    assert isinstance(by_rank[0], dict), by_rank[0]
    assert_as_good_as_pytorch(by_rank, distributed_ranks.ON_TRITON)


def test_causal_work_is_equal_at_every_stop(results):
    def work_by_stop(events):
        runs = itertools.groupby(events, lambda event: event[0].endswith("_part"))
        return [sum(scores for _, scores in run) for is_work, run in runs if is_work]

    first, *others = by_rank = [work_by_stop(events) for events in results("causal trace")]
    assert all(other == first for other in others)
    assert len(first) == 2 * len(by_rank)
    assert sum(map(sum, by_rank)) == LENGTH * (LENGTH + 1)  # the triangle, in each pass


def test_transfers_overlap_the_work_and_hold_one_slice_of_unexpanded_keys(results):
    by_rank = results("causal trace")
    size = len(by_rank)
    shapes = [(2, 2, LENGTH // size, dim) for dim in (8, 6)]
    keys, sums = ([(x, dtype) for x in shapes] for dtype in (torch.bfloat16, torch.float32))
    for events in by_rank:
        sent = [what for name, what in events if name == "pass_on"]
        assert sent == [keys] * (size - 1) + [keys, sums] * (size - 1) + [sums]
        for (name, what), (following, _) in itertools.pairwise(events):
            assert (name, what) != ("pass_on", keys) or following.endswith("_part")


def test_a_short_window_reaches_only_the_neighbour(results):
    for events in results("window trace"):
        assert [name for name, _ in events].count("pass_on") == 1 + 1 + 2


@pytest.mark.parametrize(
    ("sides", "document_length", "moves", "stops"),
    [
        ((None, 0), 8000, True, 8),
        ((None, 0), 4000, True, 8),
        ((None, 0), 300, False, 2),
        ((None, None), 8000, False, 8),
        ((100, 100), 8000, False, 3),
    ],
)
def test_tokens_change_ranks_only_where_that_saves_time(sides, document_length, moves, stops):
    sight = Sight(document_starts=tuple(range(document_length, 8000, document_length)))
    schedule = make_schedule(Outline((1000,) * 8, *sides, (sight,)), 0)
    assert (schedule.working != schedule.given, len(schedule.stops)) == (moves, stops)


def test_random_schedules_cover_each_visible_score_once():
    choose = random.Random(0)
    for _ in range(150):
        lengths = tuple(choose.randrange(9) for _ in range(choose.randint(1, 5)))
        total = sum(lengths)
        left, right = (choose.choice([None, 0, choose.randrange(30)]) for _ in range(2))
        prefix = choose.randrange(30) if right == 0 and choose.random() < 0.5 else 0
        starts = tuple(x for x in range(1, total) if choose.random() < 0.05)
        outline = Outline(lengths, left, right, (Sight(None, prefix, starts),))
        documents = torch.tensor([sum(x >= start for start in starts) for x in range(total)])
        counts = torch.zeros(total, total, dtype=torch.long)
        for rank in range(len(lengths)):
            schedule = make_schedule(outline, rank)
            tokens = [torch.tensor([*itertools.chain(*held)]) for held in schedule.working]
            for shift, parts in schedule.stops:
                for part in parts:
                    assert min(part.left or 0, part.right or 0) >= 0
                    rows, keys = tokens[rank][part.rows], tokens[rank - shift][part.keys]
                    ids = documents[keys] if part.is_diagonal else None
                    seen = visible(len(rows), len(keys), part.left, part.right, part.prefix, ids)
                    counts[rows[:, None], keys] += seen
        assert torch.equal(counts, visible(total, total, left, right, prefix, documents)), outline


def visible(rows, keys, left, right, prefix, documents):
    q, k, v = torch.zeros(1, 1, rows, 1), torch.zeros(1, 1, keys, 1), torch.eye(keys)[None, None]
    ids = None if documents is None else documents[None]
    weights, _ = reference(q, k, v, window=(left, right), prefix=prefix, documents=ids)
    return (weights[0, 0] > 0).long()
