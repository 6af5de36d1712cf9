"""Every CUDA kernel under NVIDIA's `compute-sanitizer`, on ragged shapes.

Each scenario has a process of its own. A kernel with a planted fault shows that the tool is
looking. It needs the `dev` extra. The exit status is 1 on any report, or if a kernel did not run.
"""

import argparse
import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention.flex_attention import create_block_mask

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import support
from conftest import Backend
from shown_arrivals import shown_arrivals

import heedful
from heedful._backends.common import segments
from heedful._backends.triton import two_launches
from heedful._runtime import launcher
from heedful._tools.cli.terminal import positive_integer, positive_number
from heedful.compat.fbgemm import gqa_attn_splitk
from heedful.compat.flash_attn import flash_attn_with_kvcache

KERNELS = {
    "hopper_forward", "hopper_backward", "hopper_decode", "hopper_cached", "write_agenda",
    "hopper_latent", "merge_latent", "hopper_blocks", "hopper_by_blocks", "list_blocks",
    "hopper_eight_bit", "find_frames", "round_tokens", "find_cache_frames", "round_cache",
    "portable_forward", "portable_backward", "portable_decode", "attend_part", "merge_parts",
    "short_backward", "write_scores", "multiply_scores", "bias_gradient", "backward_by_blocks",
    "bin_choices", "backward_by_tokens", "list_keys", "score_keys", "mend_heavy_keys",
    "sum_d_queries", "add_shares", "summarise_mask", "summarise_keys", "summarise_function",
    "sort_blocks", "pad_rows", "screen_boundaries", "join_segment", "screen_step", "copy_dense",
    "prepare_rows", "finish_rows", "add_span_rows", "reserve_slots", "write_rows", "rotate_rows",
    "merge_splits",
}  # fmt: skip
TOOLS = ("memcheck", "racecheck")
CONTROL = "planted fault"
# In these, one thread arrives at an mbarrier for several.
BY_PROXY = ("hopper: latent", "hopper: int8 latent", "hopper: top-k", "hopper: chosen blocks")


def dense(
    backend: Backend, dim: int, names: tuple[str, ...], deterministic: bool = False, **extra: object
) -> None:
    """With more tiles than an H100 has processors, so that persistent programs take several."""
    batch, heads, q_len, k_len = 3, (24, 6), 201, 333
    q, k, v = support.inputs(backend, q_len, k_len, dim, None, heads, batch, backend.half)
    options = support.make_options(names, backend, batch, heads[0], q_len, k_len) | extra
    for x in (q, k, v):
        x.requires_grad_()
    with support.deterministic(deterministic):
        out = heedful.attention(q, k, v, **options)
        out.backward(torch.randn_like(out))


def handoffs(backend: Backend) -> None:
    """Some walks of the backward pass end on another processor than they began on."""
    given = support.inputs(backend, 601, 777, 128, None, (11, 11), 2, backend.half)
    heedful.attention(*(x.requires_grad_() for x in given)).sum().backward()


def packed(backend: Backend) -> None:
    """Every option at once, with the gradients of the bias and the slopes."""
    q_lengths, k_lengths = [130, 0, 77], [200, 9, 61]
    given = support.inputs(backend, sum(q_lengths), sum(k_lengths), 72, batch=1)
    q, k, v = (x[0].transpose(0, 1) for x in given)
    options = support.make_options(support.EVERYTHING, backend, 3, 4, 130, 200)
    for x in (q, k, v, options["mask"], options["alibi"]):
        x.requires_grad_()
    bounds = (support.boundaries(backend, x) for x in (q_lengths, k_lengths))
    heedful.varlen_attention(q, k, v, *bounds, 130, 200, dropout=0.1, **options).sum().backward()


def bad_boundaries(backend: Backend) -> None:
    x = backend.randn(300, 4, 64).requires_grad_()
    bounds = backend.tensor([-5, 40, 90, 200, 150, 260, 9999], torch.int32)
    heedful.varlen_attention(x, x, x, bounds, bounds, 300, 300).sum().backward()


def in_segments(backend: Backend) -> None:
    with mock.patch.dict(segments.LONGEST_CHAIN, {backend.half: 128}):
        dense(backend, 64, ("causal",))


def cached(backend: Backend, tokens: int, dim: int, names: tuple[str, ...], **form: object) -> None:
    """The longest row is split among programs, and ends in the cache's last slot."""
    lengths, capacity = [1501 - tokens, 0, 77], 1501
    cache = support.filled_cache(backend, lengths, capacity, dim, 2, backend.half, **form)
    q, k, v = support.inputs(backend, tokens, tokens, dim, None, (8, 2), 3, backend.half)
    options = support.make_options(names, backend, 3, 8, tokens, cache.capacity)
    heedful.cached_attention(q, cache, k, v, **options)


def tall_tile(backend: Backend) -> None:
    """So many heads share the keys that a second launch merges the splits."""
    cache = support.filled_cache(backend, [1501, 77], 1501, 64, 1, backend.half)
    heedful.cached_attention(backend.randn(2, 40, 1, 64, dtype=backend.half), cache)


def packed_step(backend: Backend) -> None:
    """One row is named twice, and one is out of range."""
    cache = support.filled_cache(backend, [700, 0, 77, 5], 800, quant="int8", page_size=16)
    q, k, v = (backend.randn(150, heads, 64) for heads in (8, 2, 2))
    bounds, rows = backend.tensor([2, 3, 103, 110, 120, 140]), backend.tensor([0, 1, 2, 2, 9])
    heedful.varlen_cached_attention(q, cache, bounds, 100, k, v, rows=rows)


def tree(backend: Backend) -> None:
    cache = support.filled_cache(backend, [700, 0, 77], 800, 128, 2, backend.half, page_size=16)
    q, k, v = support.inputs(backend, 37, 37, 128, None, (8, 2), 3, backend.half)
    branches = backend.tensor(torch.rand(3, 37, 37).tril() > 0.5)
    heedful.cached_attention(q, cache, k, v, tree=branches)


def latent(backend: Backend, heads: int, **form: object) -> None:
    form |= {"latent": True, "value_dim": 512, "page_size": 64}
    cache = support.filled_cache(backend, [1500, 0, 77], 1501, 576, 1, backend.half, **form)
    q, k, _ = support.inputs(backend, 1, 1, 576, None, (heads, 1), 3, backend.half)
    heedful.cached_attention(q, cache, k)


def chosen(backend: Backend, heads: tuple[int, int], dim: int, block: int) -> None:
    """Some indices name no key. A key of 576 holds its value."""
    q, k, v = support.inputs(backend, 201, 333, dim, None, heads, 2, backend.half)
    q, k = (x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in (q, k))
    shape = 2, heads[1], 201, 70 if block == 1 else 3
    indices = backend.tensor(torch.randint(-1, -(-333 // block), shape), torch.int32)
    v = k[..., :512] if dim == 576 else v.requires_grad_()
    out = heedful.attention(q, k, v, indices=indices, index_block=block, causal=True)
    out.backward(torch.randn_like(out))


def functions(backend: Backend) -> None:
    table, ids = backend.randn(24, 534), backend.tensor(torch.arange(333) // 90)
    dense(
        backend, 64, (),
        score_mod=lambda score, b, h, q, kv: score + table[h, kv - q + 333],
        mask_mod=lambda b, h, q, kv: ids[q] == ids[kv],
    )  # fmt: skip


def block_mask(backend: Backend) -> None:
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 201, 333, backend.device)
    given = support.inputs(backend, 201, 333, heads=(4, 4), dtype=backend.half)
    heedful.flex_attention(*given, block_mask=mask)


def eight_bit(backend: Backend, precision: str) -> None:
    q, k, v = support.inputs(backend, 201, 333, 128, None, (24, 6), 3, backend.half)
    heedful.attention(q, k, v, causal=True, precision=precision)


def eight_bit_cache(backend: Backend, quant: str) -> None:
    cache = support.filled_cache(backend, [1501, 0, 777], 1501, 128, 2, backend.half, quant=quant)
    q = support.inputs(backend, 130, 1, 128, None, (8, 2), 3, backend.half)[0]
    heedful.cached_attention(q, cache, precision="int8")


def short_rows(backend: Backend) -> None:
    """Windows with a learnt bias, and then a padded batch."""
    for length, shape in ((49, (1, 4, 49, 49)), (197, (1, 4, 197, 197)), (301, (80, 1, 1, 301))):
        given = support.inputs(backend, length, length, 64, None, (4, 4), 80, backend.half)
        mask = backend.randn(*shape, dtype=backend.half)
        mask = mask.requires_grad_() if shape[0] == 1 else mask > -1
        out = heedful.attention(*(x.requires_grad_() for x in given), mask=mask)
        out.backward(torch.randn_like(out))


def foreign_caches(backend: Backend) -> None:
    """FBGEMM's int4 rows, and flash-attn's cache with both kinds of rotation."""
    lengths = backend.tensor([699, 5], torch.int32)
    rows = backend.tensor(torch.randint(64, (2, 700, 1, 16 + 64)), torch.uint8)
    gqa_attn_splitk(backend.randn(2, 1, 8, 128, dtype=backend.half), rows, rows, lengths, 0.1, 4, 4)
    for tokens, interleaved in ((1, True), (37, False)):
        x, (k, v) = backend.randn(2, tokens, 3, 80), backend.randn(2, 2, 699 + tokens, 3, 80)
        cos, sin = backend.randn(2, 699 + tokens, 24)
        flash_attn_with_kvcache(
            x, k, v, x, x, cos, sin, lengths, causal=True, rotary_interleaved=interleaved
        )


def standalone_step(backend: Backend) -> None:
    with mock.patch.object(two_launches, "is_traced", return_value=True):
        heedful.attention(*support.inputs(backend, 1, 701, batch=1))


def planted_fault(backend: Backend) -> None:
    """It writes past its tensor, and two warps share memory with no barrier."""
    source = """
    __global__ void planted_fault(int* x) {
        __shared__ volatile int shared[64];
        shared[threadIdx.x] = 1;
        x[threadIdx.x] = shared[63 - threadIdx.x];
    }"""
    kernel = torch.cuda._compile_kernel(source, "planted_fault")
    kernel(block=(64, 1, 1), args=[backend.tensor([0] * 63, torch.int32)])


ON_BOTH = {
    "causal, dim 128": functools.partial(dense, dim=128, names=("causal",)),
    "deterministic, dim 64": functools.partial(dense, dim=64, names=(), deterministic=True),
    "window, dim 256": functools.partial(dense, dim=256, names=("window",)),
    "mask and dropout": functools.partial(dense, dim=64, names=("mask",), dropout=0.1),
    "packed, every option": packed,
    "bad boundaries": bad_boundaries,
    "segments": in_segments,
    "cache": functools.partial(cached, tokens=1, dim=128, names=()),
    "int4 pages": functools.partial(cached, tokens=4, dim=64, names=(), quant="int4", page_size=16),
    "long chunk": functools.partial(
        cached, tokens=400, dim=128, names=(), quant="int4", page_size=16
    ),
    "packed step": packed_step,
    "dim 512": functools.partial(dense, dim=512, names=("causal",)),
    "functions": functions,
    "top-k": functools.partial(chosen, heads=(64, 1), dim=576, block=1),
    "chosen blocks": functools.partial(chosen, heads=(32, 2), dim=128, block=64),
    "fp8 products": functools.partial(eight_bit, precision="fp8"),
    "fp8 and int8, every option": functools.partial(
        cached, tokens=21, dim=128, names=support.EVERYTHING, quant=("fp8", "int8")
    ),
}
SCENARIOS: dict[str, tuple[str | None, Callable[[Backend], None]]] = {
    CONTROL: (None, planted_fault),
    **{f"{x}: {name}": (x, run) for name, run in ON_BOTH.items() for x in ("hopper", "triton")},
    "hopper: block mask": ("hopper", block_mask),
    "hopper: handoffs": ("hopper", handoffs),
    "hopper: tall tile": ("hopper", tall_tile),
    "hopper: tree": ("hopper", tree),
    "hopper: short rows": ("hopper", short_rows),
    "hopper: latent": ("hopper", functools.partial(latent, heads=128)),
    "hopper: int8 latent": ("hopper", functools.partial(latent, heads=16, quant="int8")),
    "hopper: int8 products": ("hopper", functools.partial(eight_bit, precision="int8")),
    "hopper: a cache's codes": ("hopper", functools.partial(eight_bit_cache, quant="int8")),
    "hopper: a cache rounded again": ("hopper", functools.partial(eight_bit_cache, quant="fp8")),
    "triton: top-k of plain keys": (
        "triton",
        functools.partial(chosen, heads=(4, 2), dim=64, block=1),
    ),
    "triton: foreign caches": ("triton", foreign_caches),
    "triton: standalone step": ("triton", standalone_step),
}


def run_scenario(name: str) -> set[str]:
    """The kernels that it launched."""
    backend, scenario = SCENARIOS[name]
    torch.manual_seed(0)
    with heedful.use_backend(backend or "torch"), launcher.watching(run=True) as launches:
        scenario(Backend(backend or "torch", "cuda"))
    torch.cuda.synchronize()
    return {launch.kernel.name for launch, _ in launches}


def sanitize(tool: str, name: str, port: int, timeout: float) -> tuple[bool, set[str]]:
    """Whether the report is as it should be, and the kernels that ran."""
    command = [
        "compute-sanitizer", "--tool", tool, "--target-processes", "application-only",
        "--kernel-name", f"regex={'|'.join(KERNELS)}|planted_fault", "--report-api-errors", "no",
        "--show-backtrace", "no", "--print-limit", "30", "--port", str(port),
        "--launch-timeout", "0",  # on busy cores, importing PyTorch outlasts the default
        sys.executable, __file__, "--only", name,
    ]  # fmt: skip
    if tool == "racecheck" and name in BY_PROXY:
        command.append("--show-arrivals")
    # In PyTorch's pool, a tensor's neighbours would count as its own memory.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    start = time.monotonic()
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout, check=False
        )
        output = done.stdout + done.stderr
    except subprocess.TimeoutExpired as late:
        output = f"no end within {timeout:g} s, after {late.stdout!r}"
    reports = re.search(r"SUMMARY: (\d+)", output)
    launched = re.search(r"^launched: (.*)", output, re.MULTILINE)
    kernels = set(launched[1].split() if launched else ())
    if unwatched := kernels - KERNELS:
        is_right, output = False, f"KERNELS lacks {', '.join(unwatched)}"
    elif name == CONTROL:
        is_right = bool(reports and int(reports[1]))
    else:
        is_right = bool(launched and reports and not int(reports[1]))
    verdict = "as expected" if is_right else f"FAILED\n{output}"
    print(f"{tool}, {name}, {time.monotonic() - start:.0f} s: {verdict}", flush=True)
    return is_right, kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", type=positive_integer, default=os.cpu_count() or 1, help="processes")
    add("--timeout", type=positive_number, default=600, help="seconds for one scenario")
    add(
        "--filter", default="", metavar="REGEX", help="keep the runs whose 'tool, scenario' matches"
    )
    add("--only", choices=SCENARIOS, metavar="SCENARIO", help="run this one, with no sanitizer")
    add("--show-arrivals", action="store_true", help="with --only; see shown_arrivals.py")
    arguments = parser.parse_args()
    if arguments.only:
        with shown_arrivals() if arguments.show_arrivals else contextlib.nullcontext():
            print("launched:", *sorted(run_scenario(arguments.only)))
        return 0

    runs = [
        x for x in itertools.product(TOOLS, SCENARIOS) if re.search(arguments.filter, ", ".join(x))
    ]
    ports = itertools.count(20000, 10)  # by default, all would share the same ten
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {x: pool.submit(sanitize, *x, next(ports), arguments.timeout) for x in runs}
    passed = bool(runs)
    for tool in dict.fromkeys(tool for tool, _ in runs):
        results = [x.result() for run, x in futures.items() if run[0] == tool]
        failures = sum(not is_right for is_right, _ in results)
        missed = KERNELS.difference(*(launched for _, launched in results))
        print(
            f"{tool}: {failures} of {len(results)} failed; not run: {', '.join(missed) or 'none'}"
        )
        passed &= not failures and bool(arguments.filter or not missed)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
