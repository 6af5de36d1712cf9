"""Boundaries and lengths that only the device can read: a wrong one gives NaN, and only there."""

import functools
import math
import random

import pytest
import torch
from conftest import HAS_GPU
from support import (
    EVERYTHING,
    assert_close,
    assert_gradients_close,
    assert_lse_close,
    boundaries,
    check_gradients,
    deterministic,
    gradients_of,
    make_options,
    packed_reference,
)
from torch.utils._python_dispatch import TorchDispatchMode

import heedful
from heedful._backends.torch import packed_backward
from heedful._spec.reference import reference

BATCH, HEADS, TOKENS, LONGEST = 6, 2, (330, 380), 150
GUARD, GUARD_BYTE = 4096, 0x3C  # which spells a finite number in every dtype


@pytest.fixture(autouse=True)
def _unread(monkeypatch):
    """On the CPU the host would raise first."""
    monkeypatch.setattr("heedful._ops.value_checks.check_boundaries", lambda *_: None)
    monkeypatch.setattr("heedful._dispatch.plans._plans", {})


@pytest.fixture
def guarded(monkeypatch):
    """Sets every new tensor between guard bytes, and checks them after the test."""
    blocks = []

    def new_empty_strided(like, shape, strides, dtype=None):
        dtype = dtype or like.dtype
        size = math.prod(shape) * dtype.itemsize
        block = torch.full((size + 2 * GUARD,), GUARD_BYTE, dtype=torch.uint8, device=like.device)
        blocks.append(block)
        inner = block.untyped_storage(), GUARD // dtype.itemsize, shape, strides
        return torch.empty(0, dtype=dtype, device=like.device).set_(*inner)

    def new_empty(like, *shape, dtype=None, device=None):
        sizes = torch.empty(*shape, device="meta")
        return new_empty_strided(like, sizes.shape, sizes.stride(), dtype)

    monkeypatch.setattr(torch.Tensor, "new_empty_strided", new_empty_strided)
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(
        "heedful._runtime.memory.empty_on_current_gpu",
        lambda *layout: new_empty_strided(torch.empty(0, device="cuda"), *layout),
    )
    yield
    assert blocks
    assert all((torch.cat([x[:GUARD], x[-GUARD:]]) == GUARD_BYTE).all() for x in blocks)


def between_nan(backend, tokens, heads):
    x = backend.randn(tokens + 2 * LONGEST, heads, 64)
    x[:LONGEST] = x[-LONGEST:] = math.nan
    return x[LONGEST:-LONGEST]


def qkv(backend):
    q_tokens, k_tokens = TOKENS
    return [between_nan(backend, *x) for x in ((q_tokens, HEADS), (k_tokens, 1), (k_tokens, 1))]


def random_boundaries(seed):
    """Of q and of k. Up to two are then changed, which may leave them right."""
    rng = random.Random(seed)
    sides = [sorted(rng.choices(range(x + 1), k=BATCH + 1)) for x in TOKENS]
    for _ in range(rng.choice([1, 1, 2])):
        side, place = rng.randrange(2), rng.randrange(BATCH + 1)
        far = [-1, -(2**31), TOKENS[side] + 1, 2**31 - 1]
        sides[side][place] = rng.choice([*far, *rng.choices(range(TOKENS[side]), k=4)])
    return sides


def is_sound(side, place, tokens):
    others = [(at, x) for at, x in enumerate(side) if 0 <= x <= tokens]
    in_order = all(x <= side[place] if at < place else x >= side[place] for at, x in others)
    return 0 <= side[place] <= tokens and in_order


def sort_tokens(sides, longest):
    """Whether each sequence is faulty, and for each side its spans and the tokens in doubt."""
    spans, faulty = [], [False] * BATCH
    for side, tokens in zip(sides, TOKENS, strict=True):
        sound = [is_sound(side, place, tokens) for place in range(BATCH + 1)]
        starts = [max([0, *(side[x] for x in range(b + 1) if sound[x])]) for b in range(BATCH)]
        stops = [
            min([tokens, *(side[x] for x in range(b + 1, BATCH + 1) if sound[x])])
            for b in range(BATCH)
        ]
        spans.append(list(map(slice, starts, stops)))
        for b in range(BATCH):
            faulty[b] |= not (sound[b] and sound[b + 1]) or stops[b] - starts[b] > longest
    doubtful = [torch.zeros(x, dtype=torch.bool) for x in TOKENS]
    for side in range(2):
        for b in filter(faulty.__getitem__, range(BATCH)):
            doubtful[side][spans[side][b]] = True
    return faulty, spans, doubtful


def truth_of_the_sound(faulty, spans, q, k, v, dtype, **options):
    """Zeros for the tokens of every other sequence."""
    out, lse = packed_reference(q, k, v, *torch.zeros(2, 2, dtype=int), dtype, **sinks_of(options))
    for b in range(BATCH):
        if not faulty[b]:
            own = {x: y[b : b + 1] if is_by_item(y) else y for x, y in options.items()}
            edges = [torch.tensor([side[b].start, side[b].stop]) for side in spans]
            one, one_lse = packed_reference(q, k, v, *edges, dtype, **own)
            out[spans[0][b]], lse[:, spans[0][b]] = one[spans[0][b]], one_lse[:, spans[0][b]]
    return out, lse


def sinks_of(options):
    return {"sinks": options.get("sinks")}


def is_by_item(option):
    return torch.is_tensor(option) and len(option) == BATCH


def judge(sides, longest, tensors, options, results, gradients=None, d_out=None):
    faulty, spans, doubtful = sort_tokens(sides, longest)
    rows, keys = (x.to(tensors[0].device) for x in doubtful)
    truth = functools.partial(truth_of_the_sound, faulty, spans)
    (out, lse), (exact, exact_lse) = results, truth(*tensors, torch.float64, **options)
    assert out[rows].isnan().all() and lse[:, rows].isnan().all(), sides
    assert_close(out[~rows], exact[~rows], truth(*tensors, out.dtype, **options)[0][~rows])
    assert_lse_close(lse[:, ~rows], exact_lse[:, ~rows])
    if gradients is None:
        return
    places = {"q": rows, "k": keys, "v": keys, "alibi": torch.tensor(faulty, device=rows.device)}
    right = {}
    for name, x in gradients.items():
        if name in places:
            assert x[places[name]].isnan().all(), (name, sides)
            right[name] = x.index_put((places[name],), x.new_zeros(()))
        elif rows.any():
            assert x.isnan().all(), (name, sides)
    if not all(faulty):
        assert_gradients_close(right, truth, tensors, options, (d_out, None))


def attend(cu, *tensors, **options):
    return heedful.varlen_attention(*tensors, *cu, LONGEST, LONGEST, return_lse=True, **options)


def options_and_longest(backend, names):
    options = make_options(names, backend, BATCH, HEADS, LONGEST, LONGEST)
    needs_longest = "mask" in options or backend.name in ("torch", "vulkan")
    return options, LONGEST if needs_longest else math.inf


def seeds(backend, interpreted):
    return range(interpreted if backend.interpreted or backend.name == "vulkan" else 24)


KINDS = pytest.mark.parametrize("names", [("causal",), EVERYTHING], ids=["causal", "everything"])


@KINDS
def test_outputs_are_right_or_nan(backend, guarded, names):
    tensors, (options, longest) = qkv(backend), options_and_longest(backend, names)
    for seed in seeds(backend, 8):
        sides = random_boundaries(seed)
        cu = [backend.tensor(x, torch.int32) for x in sides]
        judge(sides, longest, tensors, options, attend(cu, *tensors, **options))


def check_training(backend, names, all_seeds, function=attend):
    tensors, (options, longest) = qkv(backend), options_and_longest(backend, names)
    d_out = torch.randn_like(tensors[0])
    for seed in all_seeds:
        sides, results = random_boundaries(seed), []

        def run(*given, sides=sides, results=results, **options):
            results += function([backend.tensor(x, torch.int32) for x in sides], *given, **options)
            return results

        found = gradients_of(run, tensors, options, (d_out, None))
        judge(sides, longest, tensors, options, [x.detach() for x in results], found, d_out)


@KINDS
def test_gradients_are_right_or_nan(backend, guarded, names):
    check_training(backend, names, seeds(backend, 3))


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_deterministic_gradients_are_right_or_nan(backend):
    with deterministic():
        check_training(backend, ("causal",), range(24))


def test_compiled_gradients_are_right_or_nan(backend):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    check_training(backend, ("causal",), seeds(backend, 1)[:4], compiled)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@KINDS
def test_gradients_in_groups_are_right_or_nan(backend, monkeypatch, names):
    """As on a GPU."""
    monkeypatch.setattr(packed_backward, "is_free_to_read", lambda _: False)
    monkeypatch.setattr("heedful._backends.torch.packed.MOST_PADDING", 1)
    check_training(backend, names, range(12))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_forward_mode_gradients_are_right_or_nan(backend):
    """These follow the formula that an exported program holds."""

    def by_formula(*arguments, **options):
        with torch.autograd.forward_ad.dual_level():
            return attend(*arguments, **options)

    check_training(backend, ("causal", "alibi-by-item", "sinks"), range(8), by_formula)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("backend", ["torch-gpu", "triton", "hopper"], indirect=True)
def test_a_graph_replays_with_bad_boundaries_and_then_good_ones(backend):
    tensors, (options, longest) = qkv(backend), options_and_longest(backend, ("causal",))
    good = [list(range(0, 50 * BATCH + 1, 50))] * 2
    cu, d_out = [backend.tensor(x, torch.int32) for x in good], torch.randn_like(tensors[0])

    def step():
        leaves = [x.detach().requires_grad_() for x in tensors]
        results = attend(cu, *leaves, **options)
        found = torch.autograd.grad(results[0], leaves, d_out)
        return [x.detach() for x in results], dict(zip("qkv", found, strict=True))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, found = step()
    for sides in [*map(random_boundaries, range(8)), good]:
        for x, values in zip(cu, sides, strict=True):
            x.copy_(torch.tensor(values))
        graph.replay()
        judge(sides, longest, tensors, options, results, found, d_out)


@pytest.mark.parametrize("wrong", [2**32 + 1500, -(2**32) + 1500, 1400])
def test_one_wide_boundary_among_many(backend, wrong):
    """Cut to 32 bits, the first two would be right."""
    count, at = (2100, 1500) if backend.device == "cuda" else (12, 8)
    x, cu = backend.randn(count, 1, 64), backend.tensor(range(count + 1), torch.int64)
    cu[at] += wrong - 1500 if wrong != 1400 else -2
    out = heedful.varlen_attention(x, x, x, cu, cu, 2, 2)
    spoilt = torch.arange(at - (2 if wrong == 1400 else 1), at + 1)
    torch.testing.assert_close(out, x.index_fill(0, spoilt.to(x.device), math.nan), equal_nan=True)


def test_the_gradient_of_slopes_needs_the_maximum_lengths(backend):
    x, cu = backend.randn(220, HEADS, 64), boundaries(backend, [20, 200])
    slopes = backend.tensor([[0.1, 0.2]] * 2).requires_grad_()
    heedful.varlen_attention(x, x, x, cu, cu, 20, 20, alibi=slopes).sum().backward()
    assert slopes.grad[0].isfinite().all() and slopes.grad[1].isnan().all()


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_a_long_query_on_a_cache_whose_length_is_impossible(backend):
    lengths = backend.tensor([300, -1, 513, 512, 2**31 - 1, 0, -(2**31), 256], torch.int32)
    q, (k, v) = backend.randn(8, 16, 256, 64), backend.randn(2, 8, 4, 512, 64)
    out, lse = heedful.cached_attention(q, heedful.KVCache.wrap(k, v, lengths), return_lse=True)
    for b, length in enumerate(lengths.tolist()):
        if 0 <= length <= 512:
            one = q[b, None], k[b, None, :, :length], v[b, None, :, :length]
            truth, plain = (reference(*one, causal=True, dtype=x) for x in (torch.float64, q.dtype))
            assert_close(out[b, None], truth[0], plain[0])
        else:
            assert out[b].isnan().all() and lse[b].isnan().all()


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "heedful":  # look inside
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return function.redispatch(keys, *arguments, **keywords or {})
        result = function(*arguments, **keywords or {})
        self.entries = max(self.entries, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("in_groups", [False, True])
def test_one_long_sequence_does_not_pad_the_gradients_of_all(backend, monkeypatch, in_groups):
    monkeypatch.setattr(packed_backward, "is_free_to_read", lambda _: not in_groups)
    x, cu = backend.randn(128, 1, 256).requires_grad_(), boundaries(backend, [64] + [1] * 64)
    with LargestTensor() as largest:
        heedful.varlen_attention(x, x, x, cu, cu, 64, 64, dropout=0.1).sum().backward()
    assert x.numel() < largest.entries <= 5 * x.numel()


@pytest.mark.parametrize("backend", ["torch", "torch-gpu"], indirect=True)
def test_groups_keep_the_gradients_of_options_and_the_choices_of_dropout(backend, monkeypatch):
    monkeypatch.setattr(packed_backward, "is_free_to_read", lambda _: False)
    cu = boundaries(backend, [60, 0, *[3] * 17], first=2)
    tensors = backend.randn(3, 116, HEADS, 16, dtype=torch.float32)
    options = make_options(EVERYTHING, backend, 19, HEADS, 60, 60)
    check_gradients(*tensors, (cu, cu), with_lse=True, **options)

    def run(*given):
        torch.manual_seed(1)
        return heedful.varlen_attention(*given, cu, cu, 60, 60, dropout=0.4, return_lse=True)

    in_groups = gradients_of(run, tensors, {}, (tensors[0], None))
    monkeypatch.setattr("heedful._backends.torch.packed.MOST_PADDING", 100)
    torch.testing.assert_close(in_groups, gradients_of(run, tensors, {}, (tensors[0], None)))
