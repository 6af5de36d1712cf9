"""Seeded random calls against float64: outputs, gradients, packed sequences, caches and steps.

A kind fixes whatever a kernel is compiled for, and its cases draw the rest: lengths, batch sizes
and values. A case depends only on --seed, --per-kind, --backend, the device and its own number.
It needs the `dev` extra, since it judges as the tests do. The exit status is 1 on any mismatch.
"""

import argparse
import collections
import contextlib
import itertools
import os
import queue
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import support
from conftest import Backend

import heedful
from heedful._dispatch.choice import BACKENDS
from heedful._spec.reference import reference
from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.cli.jobs import device_for
from heedful._tools.cli.terminal import positive_integer, positive_number

CALLS = ("dense", "gradients", "cache", "packed", "dense", "packed gradients", "cache", "drop-in")
CALLS += ("step",)
ON_CACHES = ("cache", "step")
HEADS = [(1, 1), (2, 2), (3, 1), (4, 2), (6, 2), (8, 1), (5, 5), (7, 1)]
ALIGNED_DIMS = [8, 16, 24, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256]
OTHER_DIMS = [1, 5, 20, 33, 100, 320]
UNALIGNED_LAYOUTS = ("dims-first", "every-other-dim", "odd-offset")
QUANTS = [None, None, "fp8", "int8", "int4", ("int8", "int4"), (None, "fp8")]
MASKS = ("mask", "shared-mask", "key-mask", "bias")
# What models' tensors have, and random ones lack.
VALUES = {
    "keys with a constant part": lambda q, k, v: (q, k + 4 * torch.randn_like(k[:, :, :1]), v),
    "values with a mean": lambda q, k, v: (q, k, v + 1),
}
DROP_IN_TWISTS = ("float64 finfo.min", "learnt scale", "empty axis", "TF32 switch")
RARE = ("indices", "blocks of indices", "invariant", "latent", "functions", "tree", "8 bits")
BY_DEPTH = ("window", "prefix", "alibi", "documents", "mask")  # a tree changes what these mean
MOST_SCORES = 2**24  # so that sixteen float64 references fit on one GPU


@dataclass(frozen=True)
class Kind:
    call: str
    dtype: torch.dtype
    heads: tuple[int, int]
    dims: tuple[int, int]
    layouts: tuple[str | None, ...]  # of q, k and v
    options: tuple[str, ...]
    mask_layout: str | None
    quant: str | tuple[str | None, str] | None
    page_size: int | None
    deterministic: bool
    values: str | None
    twist: str | None
    rare: str | None


def draw_kind(backend: Backend, seed: int, number: int) -> Kind:
    draw = random.Random(f"kind {seed} {number}")
    calls = [x for x in CALLS if backend.name != "vulkan" or "gradients" not in x]
    call = calls[number % len(calls)]
    # Left to choose, half of the kinds suit `hopper`.
    aligned = backend.name == "hopper" or (backend.name == "best" and draw.random() < 0.5)
    # No float64: the reference would be no more exact than what it judges.
    dtypes = [torch.float16, backend.half] + [torch.float32] * (not aligned)
    quant = draw.choice(QUANTS) if call in ON_CACHES else None
    dims = ALIGNED_DIMS + OTHER_DIMS * (not aligned and not quant)
    dim = draw.choice(dims)
    layouts = [x for x in support.LAYOUTS if not (aligned and x in UNALIGNED_LAYOUTS)]
    options = draw.sample(list(support.OPTIONS), draw.choice([0, 1, 1, 2, 3, 5]))
    if call == "drop-in":
        options = [draw.choice(["causal", "causal", *MASKS]), draw.choice(["plain", "scale"])]
    return Kind(
        call,
        draw.choice(dtypes),
        draw.choice(HEADS),
        (dim, draw.choice(dims) if draw.random() < 0.25 else dim),
        tuple(draw.choice(layouts) if draw.random() < 0.4 else None for _ in "qkv"),
        tuple(options),
        draw.choice([None, None, *support.MASK_LAYOUTS]) if call in ("dense", "drop-in") else None,
        quant,
        draw.choice([None, None, 1, 16, 64]) if call in ON_CACHES else None,
        "gradients" in call and draw.random() < 0.3,
        draw.choice(list(VALUES)) if draw.random() < 0.2 and call not in ON_CACHES else None,
        draw.choice([None, *DROP_IN_TWISTS]) if call == "drop-in" else None,
        draw.choice(RARE) if call != "drop-in" and draw.random() < 0.4 else None,
    )


def draw_length(draw: random.Random, longest: int) -> int:
    """Often short, and often beside the edge of a tile."""
    edge = draw.choice([16, 32, 64, 128]) * draw.randint(1, 4) + draw.randint(-1, 1)
    return min(longest, draw.choice([draw.randint(1, 20), edge, draw.randint(1, longest)]))


def draw_lengths(draw: random.Random, count: int, longest: int) -> list[int]:
    """Some may be zero, and one is the longest."""
    lengths = [draw_length(draw, longest) * (draw.random() > 0.15) for _ in range(count - 1)]
    lengths.insert(draw.randrange(count), longest)
    return lengths


def check_case(backend: Backend, kind: Kind, draw: random.Random, sizes: dict) -> None:
    """Raises AssertionError on a mismatch. What it draws goes into `sizes`."""
    longest = 2000 if backend.device == "cuda" else 150 if backend.interpreted else 400
    batch, q_len = draw.randint(1, 2 if backend.interpreted else 4), draw_length(draw, longest)
    k_len = q_len if draw.random() < 0.3 else draw_length(draw, longest)
    if kind.call in ON_CACHES:
        q_len = draw.choice([1, 1, 1, draw.randint(2, 8), q_len])
        k_len = draw_length(draw, longest * (8 if backend.device == "cuda" else 2))
    elif kind.values == "values with a mean" and draw.random() < 0.3:  # a long row's sum drifts
        q_len, k_len = (
            min(q_len, 16),
            draw_length(draw, longest * (16 if backend.device == "cuda" else 2)),
        )
    q_len = min(q_len, MOST_SCORES // (batch * kind.heads[0] * k_len))
    sizes |= {"batch": batch, "q_len": q_len, "k_len": k_len}
    options = support.make_options(kind.options, backend, batch, kind.heads[0], q_len, k_len)
    if kind.mask_layout and "mask" in options and options["mask"].dim() == 4:
        options["mask"] = support.MASK_LAYOUTS[kind.mask_layout](options["mask"])

    def inputs(batch, q_len, k_len):
        tensors = support.inputs(backend, q_len, k_len, *kind.dims, kind.heads, batch, kind.dtype)
        tensors = VALUES[kind.values](*tensors) if kind.values else tensors
        pairs = zip(tensors, kind.layouts, strict=True)
        return [support.LAYOUTS[layout](x) if layout else x for x, layout in pairs]

    if kind.rare == "invariant":
        options["invariant"] = True
    elif kind.rare == "functions":
        options |= {"score_mod": tilt, "mask_mod": stripes}
    elif "indices" in (kind.rare or "") and kind.call in ("dense", "gradients"):
        size = options["index_block"] = 1 if kind.rare == "indices" else 16
        shape = batch, draw.choice([1, kind.heads[1]]), q_len, draw.randint(1, 70 // size)
        options["indices"] = backend.tensor(torch.randint(-1, -(-k_len // size), shape))

    if kind.call in ON_CACHES:
        lengths = sizes["lengths"] = draw_lengths(draw, batch, draw.randint(1, k_len))
        form = {"quant": kind.quant, "page_size": kind.page_size, "value_dim": kind.dims[1]}
        if kind.rare == "latent" and not isinstance(kind.quant, tuple):
            form |= {"latent": True, "value_dim": max(kind.dims[0] * 3 // 4, 1)}
        cache = support.filled_cache(
            backend, lengths, k_len, kind.dims[0], kind.heads[1], kind.dtype, **form
        )
        counts = sizes["counts"] = draw_lengths(draw, batch, q_len) if draw.random() < 0.3 else None
        options.setdefault("causal", draw.random() < 0.7)
        if kind.call == "cache" and kind.rare == "tree":
            check_tree(backend, draw, inputs(batch, min(q_len, 40), 1)[0], cache, options)
        elif kind.call == "cache":
            support.check_cached(inputs(batch, q_len, 1)[0], cache, counts, **options)
        else:
            counts = sizes["counts"] = draw_lengths(draw, batch, q_len)
            q = inputs(1, sum(counts) + 2, 1)[0][0].transpose(0, 1)
            rows, bounds = draw.sample(range(batch), batch), support.boundaries(backend, counts)
            results = heedful.varlen_cached_attention(
                q, cache, bounds, q_len, rows=rows, return_lse=True, **options
            )
            support.assert_step_close(*results, q, cache, counts, rows, **options)
    elif "packed" in kind.call:
        lengths = sizes["lengths"] = [draw_lengths(draw, batch, x) for x in (q_len, k_len)]
        bounds = tuple(support.boundaries(backend, x) for x in lengths)
        spare = draw.choice([0, 0, 3])  # tokens outside every sequence
        tensors = [x[0].transpose(0, 1) for x in inputs(1, *(sum(x) + spare for x in lengths))]
        if kind.call == "packed":
            support.check_packed(*tensors, *bounds, **options)
        else:
            support.check_gradients(*tensors, bounds, **options)
    elif kind.call == "gradients":
        with_lse = sizes["with_lse"] = draw.random() < 0.3
        support.check_gradients(*inputs(batch, q_len, k_len), with_lse=with_lse, **options)
    elif kind.call == "drop-in":
        check_with_twist(backend, kind.twist, draw, inputs(batch, q_len, k_len), options)
    elif kind.rare == "8 bits":
        precision = ("int8", "fp8")[kind.heads[0] % 2]
        support.check_eight_bit(*inputs(batch, q_len, k_len), precision, **options)
    else:
        support.check(*inputs(batch, q_len, k_len), **options)


def tilt(score, b, h, q_idx, kv_idx):
    return score * 0.8 + torch.sin((q_idx - kv_idx) / (h + 3))


def stripes(b, h, q_idx, kv_idx):
    return (kv_idx // 40 + h) % 3 != 0


def check_tree(backend: Backend, draw: random.Random, q, cache, options) -> None:
    """Against a mask that hides the other branches. The step is the end of each row."""
    tokens, lengths = q.shape[2], cache.lengths.tolist()
    options = {x: y for x, y in options.items() if x not in BY_DEPTH} | {"causal": True}
    tree = torch.eye(tokens, dtype=torch.bool)
    for token in range(1, tokens):
        tree[token] |= tree[draw.randrange(token)]
    counts = [tokens * (x >= tokens) for x in lengths]
    mask = torch.ones(len(q), 1, tokens, cache.capacity, dtype=torch.bool)
    for row, length in enumerate(lengths):
        if counts[row]:
            mask[row, :, :, length - tokens : length] = tree
    trees = backend.tensor(tree.expand(len(q), -1, -1))
    out = heedful.cached_attention(q, cache, counts=counts, tree=trees, **options)
    stored = *cache.dequantize(), lengths, counts
    support.assert_ragged_close(out, q, *stored, mask=backend.tensor(mask), **options)


def check_with_twist(backend: Backend, twist: str | None, draw: random.Random, tensors, options):
    q, k, v = tensors
    if twist == "learnt scale" and backend.name != "vulkan":
        options.pop("scale", None)
        support.check_scale_gradient(
            drop_in, q, k, v, draw.uniform(-0.4, 0.4), top_left=True, **options
        )
    elif twist == "empty axis":
        check_empty(backend, draw.randrange(4), q, k, v)
    else:
        if twist == "float64 finfo.min":
            mask = options["mask"] = backend.randn(q.shape[2], k.shape[2], dtype=torch.float64)
            mask[torch.rand_like(mask) < 0.3] = mask[0] = torch.finfo(mask.dtype).min
        truth, plain = (
            reference(q, k, v, dtype=x, top_left=True, **options)[0]
            for x in (torch.float64, q.dtype)
        )
        torch.backends.cuda.matmul.fp32_precision = "tf32" if twist == "TF32 switch" else "ieee"
        try:
            support.assert_close(drop_in(q, k, v, **options), truth, plain)
        finally:
            torch.backends.cuda.matmul.fp32_precision = "ieee"


def drop_in(q, k, v, mask=None, causal=False, scale=None, top_left=True):
    return heedful.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale, enable_gqa=True)


def check_empty(backend: Backend, axis: int, q, k, v) -> None:
    """No batch items, heads, queries or keys: the output and the gradients hold only zeros."""
    q = q if axis == 3 else q.narrow(axis, 0, 0)
    k, v = (x if axis == 2 else x.narrow(min(axis, 2), 0, 0) for x in (k, v))
    leaves = [x.detach().requires_grad_(backend.name != "vulkan") for x in (q, k, v)]
    out = drop_in(*leaves)
    assert out.shape == (*q.shape[:3], v.shape[3]) and not out.any()
    if out.requires_grad:
        for x, gradient in zip(leaves, torch.autograd.grad(out.sum(), leaves), strict=True):
            assert gradient.shape == x.shape and not gradient.any()


def run_case(backend: Backend, kind: Kind, seed: int, number: int) -> tuple[str, str]:
    """The status, and what there is to say."""
    draw, sizes = random.Random(f"case {seed} {number}"), {}
    torch.manual_seed(draw.getrandbits(32))
    with contextlib.ExitStack() as stack:
        if backend.name != "best":
            stack.enter_context(heedful.use_backend(backend.name))
        if kind.deterministic:
            stack.enter_context(support.deterministic())
        try:
            check_case(backend, kind, draw, sizes)
        except heedful.UnsupportedError as refusal:
            return "refused", str(refusal)
        except AssertionError as mismatch:
            return "mismatch", f"{explain(mismatch)}\n  {sizes}"
    return "ok", str(sizes)


def explain(mismatch: AssertionError) -> str:
    """Outside pytest a bare `assert` says nothing, so this reads the figures from its frame."""
    trace = mismatch.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    figures = {x: y for x, y in trace.tb_frame.f_locals.items() if x in ("error", "limit")}
    return " ".join(str(mismatch).split()) or f"{trace.tb_frame.f_code.co_name}: {figures}"


def run_all(backend: Backend, arguments: argparse.Namespace) -> collections.Counter:
    """Each process takes a whole kind at a time, so that no two compile the same kernel."""
    seed, deadline = arguments.seed, time.monotonic() + 60 * arguments.minutes
    idle = queue.SimpleQueue()

    def run_kind(index: int, numbers: list[int]) -> list[str]:
        kind, worker, statuses = draw_kind(backend, seed, index), idle.get(), []
        for number in numbers:
            try:
                late = time.monotonic() > deadline
                status, text = (
                    ("not run", "") if late else worker.ask(run_case, backend, kind, seed, number)
                )
            except FailedError as error:
                status, text = "error", str(error)
            if status in ("mismatch", "error"):
                print(f"case {number}: {status}: {text}\n  {kind}", flush=True)
            statuses.append(f"refused: {text}" if status == "refused" else status)
        idle.put(worker)
        return statuses

    kinds = itertools.groupby(range(arguments.count), lambda x: x // arguments.per_kind)
    with ThreadPoolExecutor(arguments.jobs) as pool, contextlib.ExitStack() as workers:
        for _ in range(arguments.jobs):
            worker = Worker(arguments.timeout, survives_errors=False)
            idle.put(workers.enter_context(contextlib.closing(worker)))
        futures = [pool.submit(run_kind, index, list(numbers)) for index, numbers in kinds]
        try:
            return collections.Counter(status for x in futures for status in x.result())
        except KeyboardInterrupt:
            workers.close()
            pool.shutdown(wait=False, cancel_futures=True)
            raise


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("count", nargs="?", type=positive_integer, default=2000, help="default: 2,000")
    add("--backend", choices=BACKENDS, help="default: the best for each call")
    add("--seed", type=int, default=0)
    add("--per-kind", type=positive_integer, default=20, help="cases of each kind; default: 20")
    add("--jobs", type=positive_integer, default=min(16, os.cpu_count() or 1), help="processes")
    add("--minutes", type=positive_number, default=1e5, help="start no case after so long")
    add("--timeout", type=positive_number, default=300, help="seconds for one case")
    add("--only", type=int, metavar="CASE", help="run this one, in this process")
    arguments = parser.parse_args()
    backend = Backend(arguments.backend or "best", device_for(arguments.backend).type)
    if arguments.only is not None:
        print(kind := draw_kind(backend, arguments.seed, arguments.only // arguments.per_kind))
        status, text = run_case(backend, kind, arguments.seed, arguments.only)
        print(f"{status}: {text}")
        return int(status != "ok")

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the other processes
    start = time.monotonic()
    counts = run_all(backend, arguments)
    seconds = time.monotonic() - start
    print(f"{backend.name} on {backend.device}, seed {arguments.seed}, {seconds:.0f} s")
    for status, count in counts.most_common():
        print(f"{count:6,} {status}")
    return int(bool(counts["mismatch"] or counts["error"] or not counts["ok"]))


if __name__ == "__main__":
    import fuzz  # under its own name, by which the other processes find `run_case`

    sys.exit(fuzz.main())
