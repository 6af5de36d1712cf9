"""What a call costs on a GPU besides its kernel: compilation, host time and memory.

With the argument `functions`, it measures calls that have a `score_mod` or a `mask_mod` instead.
"""

import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import heedful
from heedful import scaled_dot_product_attention as our_sdpa
from heedful._tools.bench.functions import make_rules

LAYERS = 24


def inputs(heads: int, length: int) -> list[torch.Tensor]:
    return [torch.randn(1, heads, length, 128, device="cuda", dtype=torch.bfloat16) for _ in "qkv"]


def seconds(call: Callable[[], object], repetitions: int, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repetitions):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repetitions


def host_times(*calls: Callable[[], object], repetitions: int = 200) -> list[float]:
    """Taken in turn."""
    rounds = [[seconds(call, repetitions, wait=False) for call in calls] for _ in range(15)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def against_sdpa(name: str, call: Callable[[Any], object], each: int = 1) -> None:
    calls = (functools.partial(call, x) for x in (pytorch_sdpa, our_sdpa))
    theirs, ours = (x / each * 1e6 for x in host_times(*calls, repetitions=200 // each))
    print(f"{name}: {ours:.1f} us, {ours / theirs:.2f} times SDPA's {theirs:.1f} us")


def through_layers(attend: Any, q: Any, k: Any, v: Any, d_out: Any) -> None:
    x = q
    for _ in range(LAYERS):
        x = attend(x, k, v, is_causal=True)
    torch.autograd.grad(x, (q, k, v), d_out)


def report_host_times() -> None:
    for heads, length, causal in [(8, 128, False), (8, 1024, True), (32, 1024, True)]:
        name, call = f"{heads} heads, {length} tokens, causal={causal}", inputs(heads, length)
        against_sdpa(name, lambda f, call=(*call,), causal=causal: f(*call, is_causal=causal))
    q, k, v = torch.randn(3, 4, 8, 256, 64, device="cuda", dtype=torch.bfloat16)
    lengths = torch.tensor([256, 200, 100, 30], device="cuda")
    real = torch.arange(256, device="cuda") < lengths[:, None, None, None]
    against_sdpa("a padding mask", lambda f: f(q, k, v, real))
    leaves, d_out = [x.requires_grad_() for x in inputs(8, 128)], inputs(8, 128)[0]
    against_sdpa("both passes, a layer", lambda f: through_layers(f, *leaves, d_out), LAYERS)

    (step, new_k, new_v), (_, old_k, old_v) = inputs(8, 1), inputs(8, 1024)
    against_sdpa("one query token", lambda f: f(step, old_k, old_v))
    cache = heedful.KVCache(1, 8, 4096, 128, dtype=q.dtype, device=q.device)
    alone, appending = host_times(
        lambda: heedful.cached_attention(step, cache),
        lambda: heedful.cached_attention(step, cache, new_k, new_v),
    )
    print(f"cached_attention: {alone * 1e6:.1f} us; with an append: {appending * 1e6:.1f} us")


def report_new_lengths() -> None:
    def plain(length: int, trains: bool) -> Callable[[], object]:
        given = [x.requires_grad_(trains) for x in inputs(8, length)]
        return functools.partial(passes, lambda: heedful.attention(*given, causal=True), given)

    def packed(longest: int, trains: bool) -> Callable[[], object]:
        given = [x[0].transpose(0, 1).contiguous().requires_grad_(trains) for x in inputs(8, 512)]
        bounds = [torch.tensor([0, 128, 256, 384, 512], device="cuda", dtype=torch.int32)] * 2
        call = functools.partial(heedful.varlen_attention, *given, *bounds, longest, longest)
        return functools.partial(passes, call, given)

    def passes(call: Callable[[], Any], given: list[Any]) -> None:
        if (out := call()).requires_grad:
            torch.autograd.grad(out, given, out.detach())

    for make, trains in itertools.product((plain, packed), (False, True)):
        make(512, trains)()
        calls = [make(length, trains) for length in range(257, 457)]
        first, again = (statistics.median(seconds(x, 1, wait=False) for x in calls) for _ in "ab")
        print(
            f"an unseen length, {make.__name__}, both passes={trains}: {first * 1e6:.1f} us, "
            f"{first / again:.2f} times a repeated one"
        )


def report(cache: str) -> None:
    q, k, v = inputs(8, 128)
    first = seconds(lambda: heedful.attention(q, k, v), 1, wait=True)
    print(f"first call on {heedful.explain(q, k, v).backend}, empty cache: {first:.1f} s")

    compiled = len(os.listdir(cache))
    for length in range(1, 200 * 41, 41):
        heedful.attention(*inputs(8, length), causal=length % 2 == 0)
    print(f"kernels compiled for 200 more lengths: {len(os.listdir(cache)) - compiled}")

    long = inputs(8, 65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = heedful.attention(*long, causal=True)
    extra = torch.cuda.max_memory_allocated() - before - out.nbytes
    print(f"memory at 65,536 tokens beyond the inputs and the output: {extra:,} bytes")


def report_functions() -> None:
    length = 256
    q, k, v = inputs(8, length)
    rules = make_rules(8, length, q.new_zeros(8, 257))
    masks = {
        name: rule.mask_mod and create_block_mask(rule.mask_mod, None, None, length, length)
        for name, rule in rules.items()
    }

    def both_passes(name: str) -> None:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = heedful.flex_attention(*leaves, rules[name].score_mod, masks[name])
        torch.autograd.grad(out, leaves, q)

    for name, cache in (("ALiBi", "an empty cache"), ("block diffusion", "another function's")):
        first = seconds(functools.partial(both_passes, name), 1, wait=True)
        print(f"first forward and backward call of {name}, with {cache}: {first:.1f} s")

    for name in ("causal", "ALiBi", "documents", "learnt positions"):
        score_mod, mask_mod, _ = rules[name]
        calls = (
            functools.partial(pytorch_sdpa, q, k, v, is_causal=True),
            functools.partial(heedful.attention, q, k, v, score_mod=score_mod, mask_mod=mask_mod),
            functools.partial(heedful.flex_attention, q, k, v, score_mod, masks[name]),
        )
        theirs, own, flex = (x * 1e6 for x in host_times(*calls))
        print(
            f"{name}: attention {own:.1f} us and flex_attention {flex:.1f} us, "
            f"{own / theirs:.2f} and {flex / theirs:.2f} times SDPA's {theirs:.1f} us"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TRITON_CACHE_DIR"] = empty_cache
        if sys.argv[1:] == ["functions"]:
            report_functions()
        else:
            report(empty_cache)
            report_host_times()
            report_new_lengths()
