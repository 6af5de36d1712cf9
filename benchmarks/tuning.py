"""What tuning gains and costs, and the small kernels against `torch.compile`.

It tunes into a temporary cache, so the user's own is neither read nor changed.
"""

import argparse
import functools
import os
import re
import statistics
import tempfile
import time

import torch
from rich.console import Console

import heedful
from heedful._cache import formats
from heedful._ops.rotary_ops import rotate as our_rotate
from heedful._spec.rotary import Rotation, rotate
from heedful._tools.bench import timing
from heedful._tools.bench.cases import Case
from heedful._tools.bench.contenders import forcing
from heedful._tools.bench.decode import DecodeCase
from heedful._tools.bench.suites import SUITES
from heedful._tools.search.calls import Recorder
from heedful._tools.search.cases import CaseTask, record_case
from heedful._tools.search.measuring import Subject
from heedful._tools.search.showing import search_and_show

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
# In one graph. With fewer calls of a microsecond, the graph's own launch would be timed.
LAPS = 32 if ON_GPU else 1
# None of these is in a suite.
UNSEEN = [
    Case(4, 28, 4, 3000, 128, causal=True),
    Case(1, 40, 8, 12000, 128, causal=True),
    Case(32, 12, 12, 384, 64),
    Case(64, 16, 16, 257, 80),
    Case(3, 32, 32, 1100, 96, causal=True),
    Case(2, 16, 8, 5000, 256, causal=True, window=1024),
    Case(1, 64, 8, 2500, 64, causal=True, window=128),
    Case(2, 10, 10, 4000, 40),
    Case(4, 16, 16, 1800, 128, causal=True, as_mask=True),
    Case(4, 28, 4, 3000, 128, causal=True, backward=True),
    Case(32, 12, 12, 384, 64, backward=True),
    Case(3, 32, 32, 1100, 96, causal=True, backward=True),
    DecodeCase(12, 32, 8, 1024, 128),
    DecodeCase(33, 12, 12, 700, 64),
    DecodeCase(4, 48, 1, 11000, 128),
    DecodeCase(3, 28, 4, 20000, 128),
    DecodeCase(6, 16, 8, 3000, 256, page_size=64),
    DecodeCase(24, 40, 8, 2000, 128, quant="int8"),
    DecodeCase(5, 32, 8, 9000, 64, quant="int4"),
    DecodeCase(2, 64, 8, 6000, 128, quant="fp8", tokens=2),
]


def search(cases, budget, backend):
    dtype = str(DTYPE).removeprefix("torch.")
    tasks = [CaseTask(case, DEVICE.type, dtype, backend) for case in cases]
    start = time.perf_counter()
    findings = search_and_show(tasks, budget, True, None, Console(width=240))
    print(f"{findings.done} of {len(tasks)} cases in {time.perf_counter() - start:.0f} s")
    confirmed = [confirm(task, findings.entries) for task in tasks]
    gains = [gain for _, gain in confirmed]
    print(
        f"Timed anew, the defaults take {statistics.geometric_mean(gains):.3f} times as long "
        f"as the tuned configs: from {min(gains):.3f} to {max(gains):.3f}."
    )
    return confirmed


def confirm(task, entries):
    """A case's winners and their gain, timed apart from the search, at a benchmark's pace."""
    subject = Subject(record_case(task)[0])
    keys = subject.rehearse({})[0]
    winners = {x: entries[x] for x in keys if x in entries and entries[x].config}
    tuned = {key: x.config for key, x in winners.items()}
    kernels = {x.kernel for x in keys}
    timers = {
        name: timing.make_timer(subject.launches(configs, kernels), DEVICE)
        for name, configs in (("default", {}), ("tuned", tuned))
    }
    before, after = map(statistics.median, timing.race(timers, 7).values())
    label = f"{task.case.shape}, {task.case.variant}{', both passes' * task.case.backward}"
    print(f"{label:70}{before * 1e6:9.1f} us {after * 1e6:9.1f} us {before / after:6.3f}")
    times = {"default_us": before * 1e6, "tuned_us": after * 1e6}
    return {key: x._replace(**times) for key, x in winners.items()}, before / after


def unseen(budget, backend):
    search(UNSEEN, budget, backend)


def model(budget, backend):
    search([case for x in SUITES["voxtral-mini-3b"] for case in x.cases], budget, backend)


def small_kernels(tokens):
    """Each is (name, kernel, our call, the same in PyTorch, its inputs, the bytes that move)."""
    q, k, v, d_out = torch.randn(4, 4, 16, tokens, 128, dtype=DTYPE, device=DEVICE)
    firsts = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    for quant in (None, "fp8", "int8", "int4"):
        cache = heedful.KVCache(*k.shape, dtype=DTYPE, device=DEVICE, quant=quant)
        held = cache._calls.contents
        names, stored = formats.parse_quant(quant), held.store.sides(held.k, held.v)

        def write(k, v, firsts, stored, names=names):
            slots = firsts[:, None] + torch.arange(tokens, device=DEVICE)
            items = torch.arange(4, device=DEVICE)[:, None]
            for x, name, targets in zip((k, v), names, stored, strict=True):
                for part, target in zip(formats.quantize(x, name), targets, strict=True):
                    if target is not None:
                        target[items, :, slots] = part.transpose(1, 2)

        ours, moved = functools.partial(cache.append, k, v), 2 * k.nbytes + cache.nbytes
        yield f"write {quant or 'plain'}", "write_rows", ours, write, (k, v, firsts, stored), moved

    cos, sin = torch.randn(2, tokens, 64, dtype=DTYPE, device=DEVICE)
    for interleaved in (False, True):
        rotation = Rotation(q, cos, sin, firsts, 1, interleaved)
        ours = functools.partial(our_rotate, rotation)
        name = "rotary, interleaved" if interleaved else "rotary, in halves"
        yield name, "rotate_rows", ours, rotate, (rotation,), 2 * q.nbytes

    def differentiate():
        leaf = q.detach().requires_grad_()
        heedful.attention(leaf, k[:, :, :16], v[:, :, :16]).backward(d_out)

    def row_sums(out, remainder, d_out, softmax):
        """The kernel also carries two of the forward pass's statistics over."""
        _, top, log_total = softmax
        root = (remainder * (1.25 / 127 * 2.0**-96)).view(torch.int32)
        scaled = ((root << 2) | (root & -(2**31))).view(torch.float32)
        power = (out.float().view(torch.int32) & 0x7F800000).view(torch.float32)
        exact = out + scaled * 2.0**-6 * power
        sums = (exact * d_out).sum(-1).masked_fill(log_total.isposinf(), 0)
        return torch.stack([sums, top, log_total])

    softmax = torch.randn(3, *q.shape[:3], device=DEVICE)
    given = q, torch.randint_like(q, -128, 128, dtype=torch.int8), d_out, softmax
    moved = sum(x.nbytes for x in given[:3])
    yield "row sums", "prepare_rows", differentiate, row_sums, given, moved

    def share_groups_out():
        """With a mask for each head, each head leaves sums of its own."""
        leaves = [x[:, :4].detach().requires_grad_() for x in (k, v)]
        bias = q.new_zeros(16, 1, tokens)
        heedful.attention(q[:, :, :16], *leaves, mask=bias).backward(d_out[:, :, :16])

    def span_sums(*by_span):
        return [x.unflatten(1, (4, 4)).sum(2) for x in by_span]

    yield "span sums", "add_span_rows", share_groups_out, span_sums, (k, v), 2.5 * k.nbytes

    length = max(tokens, 128)
    mask = torch.rand(4, 1, length, length, device=DEVICE) < 0.5

    def summary(mask):
        """Each tile's kind, and how many before it in its row are not empty."""
        tiles = mask.view(4, -1, 128, length // 128, 128)
        visible = tiles.any((2, 4))
        return 2 * visible + ~tiles.all((2, 4)), visible.cumsum(2)

    x = q.new_zeros(4, 1, length, 128)
    ours = functools.partial(heedful.attention, x, x, x, mask=mask)
    yield "mask summary", "summarise_mask", ours, summary, (mask,), mask.nbytes


def small(backend, sizes, pattern):
    copied = timing.copy_rate(DEVICE)
    for tokens in sizes:
        for name, kernel, ours, formula, given, moved in small_kernels(tokens):
            if not re.search(pattern, name):
                continue
            with Recorder() as recorder, forcing(backend):
                ours()
            subject = Subject(recorder.calls()[0])
            assert subject.find_fault({}) is None
            torch.compiler.reset()
            compiled = torch.compile(formula, mode="max-autotune-no-cudagraphs", dynamic=False)
            (theirs := functools.partial(compiled, *given))()
            timers = {
                "ours": timing.make_timer(subject.launches({}, {kernel}) * LAPS, DEVICE),
                "compiled": timing.make_timer([theirs] * LAPS, DEVICE),
            }
            own, other = map(statistics.median, timing.race(timers, 7).values())
            print(
                f"{name:20} {tokens:5} tokens: {own * 1e6:8.2f} us, {other / own:6.3f} times as "
                f"fast as torch.compile, {moved / own / copied:4.0%} of the copy rate"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["unseen", "model", "small"])
    parser.add_argument("--budget", type=float, default=500, help="seconds for a search")
    parser.add_argument("--backend", choices=["hopper", "triton"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8192], help="for `small`")
    parser.add_argument("--filter", default="", metavar="REGEX", help="for `small`: its names")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HEEDFUL_CACHE_DIR"] = folder
        if arguments.part == "small":
            small(arguments.backend, arguments.tokens, arguments.filter)
        else:
            parts = {"unseen": unseen, "model": model}
            parts[arguments.part](arguments.budget, arguments.backend)


if __name__ == "__main__":
    main()
