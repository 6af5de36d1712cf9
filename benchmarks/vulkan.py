"""Check, then time, decode, prefill and a whole step on a Vulkan adapter, in both storages.

Decode and prefill are timed by the device's timestamps, and the step by the host's clock.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import heedful
import heedful.vulkan
from heedful._runtime.tuning.space import Knobs, spell
from heedful._spec.reference import error_and_limit, reference
from heedful._tools.bench.vulkan import cold_copies, current_device, device_timer
from heedful.tuning import use_config

HEADS, KV_HEADS, DIM = 32, 8, 128
CHECKED_ROWS = 16
# What `--sweep` tries beside the default.
OTHER_CONFIGS: dict[str, list[Knobs]] = {
    "vulkan_decode": [
        *({"workgroups": x} for x in (256, 512, 1024)),
        {"shuffles": 0},
        {"rows": 4, "quads": 1, "workgroups": 256},
        {"quads": 1, "threads": 256},
        {"threads": 64, "workgroups": 512},
        {"threads": 256, "workgroups": 128},
    ],
    "vulkan_prefill": [
        {"thread_rows": 4},
        {"unrolled": 1},
        {"staged_octets": 2},
        {"rows": 32, "thread_rows": 4},
    ],
}


class Sizes(NamedTuple):
    keys: int
    large_batch: int  # of rows of `keys`
    prompt: int
    calls: int  # in a sample of decode


FULL, SMALL = Sizes(16381, 8, 4096, 20), Sizes(253, 2, 64, 2)


class WrongResultError(Exception):
    pass


def draw(batch: int, heads: int, tokens: int) -> Tensor:
    return torch.randn(batch, heads, tokens, DIM).half()


def check(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Some rows of the first and last groups of heads, against float64."""
    rows = torch.linspace(0, q.shape[2] - 1, CHECKED_ROWS).long().unique()
    group = HEADS // KV_HEADS
    for item, head in ((0, 0), (len(q) - 1, KV_HEADS - 1)):
        own = slice(item, item + 1), slice(head * group, (head + 1) * group)
        sides = (x[item : item + 1, head : head + 1] for x in (k, v))
        expected = functools.partial(reference, q[own], *sides, rows=rows, causal=True)
        error, limit = error_and_limit(
            out[own][:, :, rows], expected()[0], expected(dtype=q.dtype)[0]
        )
        if not error <= limit:
            raise WrongResultError(f"WRONG: an error of {error:.1e} against a limit of {limit:.1e}")


def filled_cache(k: Tensor, v: Tensor, storage: str, room: int = 0) -> heedful.KVCache:
    batch, _, tokens, _ = k.shape
    cache = heedful.KVCache(
        batch, KV_HEADS, tokens + room, DIM, dtype=k.dtype, device="vulkan", storage=storage
    )
    cache.append(k, v)
    return cache


def median_seconds(calls: list[Callable[[], object]], repetitions: int) -> float:
    timer = device_timer(calls)
    timer(len(calls))
    return statistics.median(timer(repetitions) for _ in range(5))


def decode(k: Tensor, v: Tensor, storage: str, sizes: Sizes) -> Callable[[], str]:
    q, size = draw(len(k), HEADS, 1), k.nbytes + v.nbytes
    caches = [filled_cache(k, v, storage) for _ in range(cold_copies(size))]

    def measure() -> str:
        check(heedful.cached_attention(q, caches[0]), q, k, v)
        calls = [functools.partial(heedful.cached_attention, q, cache) for cache in caches]
        seconds = median_seconds(calls, sizes.calls)
        return f"{seconds * 1e6:,.1f} us, {size / seconds / 1e9:,.1f} GB/s"

    return measure


def prefill(k: Tensor, v: Tensor, storage: str, sizes: Sizes) -> Callable[[], str]:
    q, k, v = draw(1, HEADS, sizes.prompt), k[:, :, : sizes.prompt], v[:, :, : sizes.prompt]
    call = functools.partial(heedful.cached_attention, q, filled_cache(k, v, storage))
    flops = 4 * HEADS * DIM * sizes.prompt * (sizes.prompt + 1) // 2

    def measure() -> str:
        check(call(), q, k, v)
        seconds = median_seconds([call], 1)
        return f"{seconds * 1e3:,.2f} ms, {flops / seconds / 1e12:.3g} TFLOP/s"

    return measure


def whole_step(k: Tensor, v: Tensor, storage: str, sizes: Sizes) -> Callable[[], str]:
    steps = 10 * sizes.calls
    cache, q = filled_cache(k[:, :, :-1], v[:, :, :-1], storage, 1 + steps), draw(1, HEADS, 1)
    new = k[:, :, -1:].contiguous(), v[:, :, -1:].contiguous()

    def measure() -> str:
        cache.truncate(k.shape[2] - 1)
        check(heedful.cached_attention(q, cache, *new), q, k, v)
        samples = []
        for _ in range(steps):
            start = time.perf_counter()
            heedful.cached_attention(q, cache, *new)
            samples.append((time.perf_counter() - start) * 1e6)
        return f"{statistics.median(samples):,.0f} us, and at best {min(samples):,.0f}"

    return measure


def run(sizes: Sizes, storages: list[str], sweep: bool) -> bool:
    """Whether every result was right."""
    device = current_device()
    print(f"{device.adapter}; {device.adapter.driver}; subgroups: {device.has_subgroups}")
    print(f"float16, {HEADS}/{KV_HEADS} heads, head dim {DIM}", flush=True)
    torch.manual_seed(0)
    one = draw(1, KV_HEADS, sizes.keys), draw(1, KV_HEADS, sizes.keys)
    many = [torch.cat([x.roll(n, 3) for n in range(sizes.large_batch)]) for x in one]
    cases = [
        (f"decode, {sizes.keys:,} keys", decode, one, "vulkan_decode"),
        (f"decode, {2 * many[0].nbytes / 2**20:.0f} MiB", decode, many, "vulkan_decode"),
        (f"causal prefill, {sizes.prompt:,} tokens", prefill, one, "vulkan_prefill"),
        ("whole step from Python", whole_step, one, ""),
    ]
    all_right = True
    for storage, (title, prepare, (k, v), kernel) in itertools.product(storages, cases):
        measure = prepare(k, v, storage, sizes)
        for knobs in [{}, *OTHER_CONFIGS.get(kernel, []) * sweep]:
            try:
                with use_config(kernel, **knobs) if knobs else contextlib.nullcontext():
                    found = measure()
            except WrongResultError as error:
                found, all_right = str(error), False
            except ValueError as error:
                if not knobs:
                    raise
                found = str(error)  # the adapter has no room for this config
            label = f"  {spell(knobs)}" if knobs else title
            print(f"{storage:8}{label:34}{found}", flush=True)
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", help="an index, a kind or a part of a name; default: the best")
    parser.add_argument("--storage", choices=("buffer", "texture"), help="default: both")
    parser.add_argument("--small", action="store_true", help="sizes for a software adapter")
    parser.add_argument("--sweep", action="store_true", help="also time other configs")
    parser.add_argument(
        "--hold-clock", action="store_true",
        help="open a CUDA context, without which an H100 soon drops to its idle clock",
    )  # fmt: skip
    arguments = parser.parse_args()
    if arguments.hold_clock:
        if not torch.cuda.is_available():
            parser.error("--hold-clock needs CUDA")
        torch.zeros(1, device="cuda")
    storages = [arguments.storage] if arguments.storage else ["buffer", "texture"]
    try:
        with heedful.vulkan.use(arguments.adapter):
            all_right = run(SMALL if arguments.small else FULL, storages, arguments.sweep)
    except (heedful.UnsupportedError, ValueError) as error:
        parser.error(str(error))
    raise SystemExit(not all_right)


if __name__ == "__main__":
    main()
