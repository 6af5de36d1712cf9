"""What a call costs on a GPU besides its kernel: compilation, host time and memory."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import heedful


def inputs(heads: int, length: int) -> torch.Tensor:
    return torch.randn(3, 1, heads, length, 128, device="cuda", dtype=torch.bfloat16)


def seconds(call: Callable[[], object], repetitions: int, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repetitions):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repetitions


def host_times(*calls: Callable[[], object]) -> list[float]:
    """Taken in turn."""
    rounds = [[seconds(call, 200, wait=False) for call in calls] for _ in range(25)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def report_decode() -> None:
    _, k, v = inputs(8, 1024)
    q, new_k, new_v = inputs(8, 1)
    cache = heedful.KVCache(1, 8, 8192, 128, dtype=q.dtype, device=q.device)
    calls = {
        "SDPA": lambda: pytorch_sdpa(q, k, v),
        "the drop-in": lambda: heedful.scaled_dot_product_attention(q, k, v),
        "cached_attention": lambda: heedful.cached_attention(q, cache),
        "cached_attention with an append": lambda: heedful.cached_attention(q, cache, new_k, new_v),
    }
    for name, time_taken in zip(calls, host_times(*calls.values()), strict=True):
        print(f"host time, one query token, {name}: {time_taken * 1e6:.1f} us")


def report(cache: str) -> None:
    q, k, v = inputs(8, 128)
    first = seconds(lambda: heedful.attention(q, k, v), 1, wait=True)
    print(f"first call on {heedful.explain(q, k, v).backend}, empty cache: {first:.1f} s")

    compiled = len(os.listdir(cache))
    for length in range(1, 200 * 41, 41):
        heedful.attention(*inputs(8, length), causal=length % 2 == 0)
    print(f"kernels compiled for 200 more lengths: {len(os.listdir(cache)) - compiled}")

    for heads, length, causal in [(8, 128, False), (8, 1024, True), (32, 1024, True)]:
        q, k, v = inputs(heads, length)
        theirs, ours = host_times(
            functools.partial(pytorch_sdpa, q, k, v, is_causal=causal),
            functools.partial(heedful.scaled_dot_product_attention, q, k, v, is_causal=causal),
        )
        print(
            f"host time, {heads} heads, {length} tokens, causal={causal}: {ours * 1e6:.1f} us, "
            f"{ours / theirs:.2f} times SDPA's {theirs * 1e6:.1f} us"
        )

    long = inputs(8, 65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = heedful.attention(*long, causal=True)
    extra = torch.cuda.max_memory_allocated() - before - out.nbytes
    print(
        f"memory at 65,536 tokens beyond {long.nbytes:,} bytes of input and the output: {extra:,}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TRITON_CACHE_DIR"] = empty_cache
        report(empty_cache)
        report_decode()
