"""A plan that is resized must launch exactly what a fresh one would."""

import gc
import random
import weakref

import pytest
import torch

from heedful._backends import hopper, triton
from heedful._backends.common import growth, segments
from heedful._runtime import gpu, launcher
from heedful._runtime.tuning import lookup
from heedful._spec.gradients import Request, Results, Wanted
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import check_call

pytest.importorskip("triton")

# Few processors and a small L2, so that short calls already differ in bands and head groups.
SMALL_HOPPER = gpu.Gpu("nvidia", (9, 0), 4, 232448, 2**19)
BACKENDS = pytest.mark.parametrize("serving", [hopper, triton], ids=["hopper", "triton"])
LAYOUTS = ["heads first", "tokens first", "fused", "packed", "packed heads first"]
VARIANTS = {
    "plain": Variant(),
    "causal": Variant(right=0, return_lse=True),
    "options": Variant(left=70, right=0, softcap=3.0, shared_prefix=5),
}


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: SMALL_HOPPER)
    with launcher.watching(run=False) as watched:
        yield watched


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def make_call(layout, variant, q_len, k_len, sequences=3, kv_heads=2):
    def make(length, heads):
        if layout == "heads first":
            return empty(2, heads, length, 64)
        if layout == "tokens first":
            return empty(2, length, heads, 64).transpose(1, 2)
        if layout == "fused":
            return empty(2, length, 3, heads, 64)[:, :, 1].transpose(1, 2)
        if layout == "packed":
            return empty(length, heads, 64)
        return empty(heads, length, 64).transpose(0, 1)

    tensors = Tensors(make(q_len, 8), make(k_len, kv_heads), make(k_len, kv_heads))
    if variant.softcap:
        tensors = tensors._replace(alibi=torch.ones(8), sinks=torch.ones(8))
    if layout.startswith("packed"):
        boundaries = torch.zeros(sequences + 1, dtype=torch.int32)
        count = sequences if variant.softcap is None else 3
        tensors = tensors._replace(
            cu_seqlens_q=boundaries[: count + 1], cu_seqlens_k=boundaries[: count + 1]
        )
        variant = variant._replace(max_seqlen_q=q_len // 2 + 1, max_seqlen_k=k_len // 2 + 1)
    return variant, tensors


def random_calls(layout, variant, kv_heads=2):
    draw = random.Random(0).randint
    for _ in range(16):
        yield make_call(layout, variant, draw(260, 1000), draw(520, 1000), draw(3, 4), kv_heads)


def spelt(x):
    """With the types, since they decide the binary."""
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype
    if isinstance(x, (tuple, list)):
        return type(x).__name__, [spelt(item) for item in x]
    if hasattr(x, "block_shape"):
        return x.shape, x.strides, x.block_shape, x.layout, x.padding
    return type(x), x


def launched(launches, plan, *call):
    launches.clear()
    results = plan(*call)
    return spelt(results), [
        (launch.kernel.name, launch.programs, spelt(launch._values), spelt(tensors),
         spelt(launch.compiler_input(tensors)[0]))
        for launch, tensors in launches
    ]  # fmt: skip


def results_of(serving, variant, tensors, summed=False):
    out, statistics, remainder = serving.plan_training(check_call(tensors, variant))(tensors, None)
    d_out = empty(1).expand(out.shape) if summed else torch.empty_like(out)
    return Results(None, out, statistics, remainder, d_out, None)


@BACKENDS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("entry", ["plan", "plan_training"])
def test_forward(launches, serving, layout, kind, entry):
    plan, families = None, set()
    for variant, tensors in random_calls(layout, VARIANTS[kind]):
        families.add(growth.family_of(tensors))
        fresh = getattr(serving, entry)(check_call(tensors, variant))
        plan = fresh if plan is None else plan.resized(variant, tensors)
        assert launched(launches, plan, tensors) == launched(launches, fresh, tensors)
    assert len(families) == 1 and None not in families


@BACKENDS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "kv_heads", "summed", "request_"),
    [
        ("plain", 8, False, Request(Wanted(True, True, True))),
        ("causal", 2, True, Request(Wanted(True, True, True))),
        ("options", 1, False, Request(Wanted(True, True, True, sinks=True), deterministic=True)),
        ("causal", 2, False, Request(Wanted(v=True))),
    ],
)
def test_backward(launches, serving, layout, kind, kv_heads, summed, request_):
    plan = None
    for variant, tensors in random_calls(layout, VARIANTS[kind], kv_heads):
        results = results_of(serving, variant, tensors, summed)
        fresh = serving.plan_backward(check_call(tensors, variant), results, request_)
        plan = fresh if plan is None else plan.resized(variant, tensors, results)
        call = tensors, results
        assert launched(launches, plan, *call) == launched(launches, fresh, *call)


@BACKENDS
def test_a_near_length_looks_up_no_config(launches, monkeypatch, serving):
    request = Request(Wanted(True, True, True))
    calls = [make_call("packed", Variant(), x, x, kv_heads=8) for x in (300, 400)]
    first, second = (results_of(serving, *call) for call in calls)
    (variant, tensors), problem = calls[1], check_call(*calls[0][::-1])
    forward, backward = serving.plan(problem), serving.plan_backward(problem, first, request)
    forward(problem.tensors), backward(problem.tensors, first)
    monkeypatch.delattr(lookup, "choose")
    assert forward.resized(variant, tensors) is not None
    assert backward.resized(variant, tensors, second) is not None


@pytest.mark.parametrize("packed", [False, True])
def test_resized_plans_give_the_same_bits(backend, packed):
    serving = {"hopper": hopper, "triton": triton}.get(backend.name)
    if serving is None:
        pytest.skip("has no resized plans")
    request = Request(Wanted(True, True, True), deterministic=True)
    forward = backward = None
    for length in (70, 127, 99):
        q, k, v = (backend.randn(1, heads, length, 32) for heads in (2, 1, 1))
        tensors, variant = Tensors(q, k, v), Variant(right=0)
        if packed:
            cu = backend.tensor([0, 5, length], torch.int32)
            rows = (x[0].transpose(0, 1) for x in (q, k, v))
            tensors = Tensors(*rows, cu_seqlens_q=cu, cu_seqlens_k=cu)
            variant = variant._replace(max_seqlen_q=length - 5, max_seqlen_k=length - 5)
        problem = check_call(tensors, variant)
        fresh = serving.plan_training(problem)
        forward = forward.resized(variant, tensors) if forward else fresh
        outputs = forward(tensors, None)
        assert all(map(torch.equal, outputs, fresh(tensors, None)))
        results = Results(None, *outputs, backend.randn(*tensors.q.shape), None)
        fresh = serving.plan_backward(problem, results, request)
        backward = backward.resized(variant, tensors, results) if backward else fresh
        assert all(map(torch.equal, backward(tensors, results)[:3], fresh(tensors, results)[:3]))


def test_other_results_are_not_taken_for_the_first_ones(launches):
    request = Request(Wanted(True, True, True))
    variant, tensors = make_call("heads first", Variant(), 300, 300)
    problem, results = check_call(tensors, variant), results_of(hopper, variant, tensors)
    plan = hopper.plan_backward(problem, results, request)
    plan(tensors, results)
    for other in (
        results._replace(d_out=empty(1).expand(results.out.shape)),
        results._replace(d_out=empty(2, 300, 8, 64).transpose(1, 2)),
        results._replace(d_lse=torch.empty(2, 8, 300)),
    ):
        resized = plan.resized(variant, tensors, other)
        fresh = hopper.plan_backward(problem, other, request)
        call = tensors, other
        assert launched(launches, resized, *call) == launched(launches, fresh, *call)
    assert plan.resized(variant, tensors, results._replace(d_out=results.d_out[:, :, 1:])) is None


def test_a_length_that_needs_segments_gets_them(launches, monkeypatch):
    monkeypatch.setitem(segments.LONGEST_CHAIN, torch.bfloat16, 400)
    plan = hopper.plan(check_call(*make_call("heads first", Variant(), 300, 300)[::-1]))
    assert plan.resized(*make_call("heads first", Variant(), 300, 500)) is None
    variant, tensors = make_call("heads first", Variant(), 300, 900)
    _, kernels = launched(launches, plan.resized(variant, tensors), tensors)
    assert "join_segment" in [name for name, *_ in kernels]


@pytest.mark.parametrize("longest", [0, -300, 2**31])
def test_an_odd_maximum_length_is_planned_afresh(launches, longest):
    variant, tensors = make_call("packed", Variant(), 600, 600)
    plan = hopper.plan(check_call(tensors, variant))
    assert plan.resized(variant._replace(max_seqlen_k=longest), tensors) is None


@BACKENDS
def test_plans_keep_no_tensors(launches, serving):
    variant, tensors = make_call("packed", VARIANTS["options"], 300, 300)
    problem, results = check_call(tensors, variant), results_of(serving, variant, tensors)
    forward = serving.plan(problem)
    backward = serving.plan_backward(problem, results, Request(Wanted(True, True, True)))
    forward(tensors), backward(tensors, results)
    plans = forward.resized(variant, tensors), backward.resized(variant, tensors, results)
    references = [weakref.ref(x) for x in (*tensors, *results) if x is not None]
    del tensors, problem, results
    launches.clear()
    gc.collect()
    assert None not in plans and not any(x() is not None for x in references)


def test_families_leave_out_invalid_calls_and_part_unlike_ones():
    _, dense = make_call("heads first", Variant(), 100, 100)
    _, packed = make_call("packed", Variant(), 100, 100)
    for invalid in (
        dense._replace(v=dense.v[:, :, 1:]),
        dense._replace(q=dense.q[:, :, :0]),
        dense._replace(k=dense.k[0]),
        dense._replace(k=None),
        dense._replace(mask=torch.ones(100, 100)),
        packed._replace(v=packed.v[1:]),
        packed._replace(cu_seqlens_k=None),
        packed._replace(cu_seqlens_k=packed.cu_seqlens_k[1:]),
    ):
        assert growth.family_of(invalid) is None
    unlike = [
        dense,
        packed,
        dense._replace(q=dense.q[:, :, :1]),
        dense._replace(q=dense.q[:, :, :2]),
        dense._replace(q=dense.q[:1]),
        dense._replace(k=dense.k.half()),
        dense._replace(v=dense.v[..., :32]),
        dense._replace(sinks=torch.ones(8)),
        packed._replace(cu_seqlens_q=packed.cu_seqlens_q.long()),
    ]
    assert len({None, *map(growth.family_of, unlike)}) == len(unlike) + 1
