"""On a GPU: lower attention to a .pte, check one with a cache, or race ExecuTorch's SDPA."""

import argparse
import functools
import importlib
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

import heedful
from heedful._spec.reference import error_and_limit, reference
from heedful._tools.bench import timing
from heedful._tools.bench.entries import L2_MULTIPLE
from heedful._tools.bench.workloads import CHECKED_ROWS
from heedful.export import CacheBuffers, replace_sdpa, standalone, to_executorch

DEVICE, DTYPE, ROUNDS = torch.device("cuda"), torch.bfloat16, 7  # its operators take only bfloat16
THEIR_TOLERANCE = 1e-2  # what ExecuTorch's own tests allow; heedful is held to its error rule
STEPS, MOST_ERROR = 32, 2  # the latter in units of eager mode's error, as in export_matrix.py

Inputs = tuple[Tensor, ...]
Contender = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]  # only the call is timed


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False

    def inputs(self, device: torch.device) -> Inputs:
        sizes = (self.heads, self.queries), *[(self.kv_heads, self.keys)] * 2
        return tuple(torch.randn(1, *x, self.dim, device=device, dtype=DTYPE) for x in sizes)


SHAPES = {
    "whisper-small encoder": Shape(12, 12, 1500, 1500, 64),
    "whisper-small self": Shape(12, 12, 1, 448, 64),
    "whisper-small cross": Shape(12, 12, 1, 1500, 64),
    "turbo and Voxtral encoder": Shape(20, 20, 1500, 1500, 64),
    "turbo self": Shape(20, 20, 1, 448, 64),
    "turbo cross": Shape(20, 20, 1, 1500, 64),
    "Voxtral prefill 1024": Shape(32, 8, 1024, 1024, 128, causal=True),
    "Voxtral prefill 8192": Shape(32, 8, 8192, 8192, 128, causal=True),
    "Voxtral decode 1024": Shape(32, 8, 1, 1024, 128),
    "Voxtral decode 8192": Shape(32, 8, 1, 8192, 128),
}
METHODS = {"prefill": SHAPES["Voxtral prefill 1024"], "decode": SHAPES["Voxtral decode 1024"]}


class Attention(torch.nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=self.causal, enable_gqa=True
        )


def exported(module: torch.nn.Module, inputs: Inputs) -> ExportedProgram:
    program, _, left = replace_sdpa(torch.export.export(module, inputs))
    if left:
        raise RuntimeError(f"SDPA nodes were left: {left}")
    return standalone(program)


def save(program: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    program.write_tensor_data_to_file(str(path.parent))
    path.write_bytes(program.buffer)


def write_pte(folder: Path, device: torch.device) -> None:
    # Imported here, so that a release whose exporter needs a newer PyTorch can still be raced.
    from heedful._export.executorch import lower_for_gpu

    methods = {name: exported(Attention(x.causal), x.inputs(device)) for name, x in METHODS.items()}
    save(lower_for_gpu(methods), folder / "attention.pte")
    for path in sorted(folder.glob("*.pt[de]")):
        print(f"{path}: {path.stat().st_size:,} bytes")


class Step(torch.nn.Module):
    """Nothing tells it its position, so it is right only if the runtime keeps its cache."""

    def __init__(self, cache: heedful.KVCache) -> None:
        super().__init__()
        self.state = CacheBuffers(cache)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return heedful.cached_attention(q, self.state.cache, k, v)


def run_as_pte(program: ExportedProgram, steps: list[Inputs]) -> list[Tensor]:
    from executorch.runtime import Runtime

    with tempfile.TemporaryDirectory() as folder:
        save(to_executorch(program), path := Path(folder, "step.pte"))
        weights = next(Path(folder).glob("*.ptd"), None)
        method = Runtime.get().load_program(path, data_path=weights).load_method("forward")
        return [method.execute([x.cpu() for x in inputs])[0] for inputs in steps]


@torch.no_grad()
def check_cache(device: torch.device, run: Callable[..., list[Tensor]] = run_as_pte) -> None:
    """Fills the last slots of a cache that starts with a prompt, and then goes one step too far."""
    _, kv_heads, _, capacity, dim, _ = shape = METHODS["decode"]
    dtype, prompt = DTYPE if device.type == "cuda" else torch.float32, capacity - STEPS
    q, k, v = (x.to(dtype) for x in shape._replace(queries=STEPS).inputs(device))
    new = q, k[:, :, prompt:], v[:, :, prompt:]
    steps = [tuple(x[:, :, [i]].contiguous() for x in new) for i in range(STEPS)]
    cache = heedful.KVCache(1, kv_heads, capacity, dim, dtype=dtype, device=device)
    cache.append(k[:, :, :prompt], v[:, :, :prompt])
    *found, beyond = run(torch.export.export(Step(cache), steps[0]), [*steps, steps[0]])

    truth = reference(q, k, v, causal=True)[0]
    eager = reference(q, k, v, causal=True, dtype=DTYPE)[0]
    error, eager_error = (
        ((x - truth).norm() / truth.norm()).item() for x in (torch.cat(found, 2).to(device), eager)
    )
    print(f"{STEPS} steps: error {error:.1e}, and {eager_error:.1e} in eager bfloat16")
    if not error <= MOST_ERROR * eager_error:
        raise SystemExit(f"the error is more than {MOST_ERROR} times eager mode's")
    if not beyond.isnan().all():
        raise SystemExit("a step beyond the cache's capacity gave numbers")


def compile_package(shape: Shape, path: str, device: torch.device) -> str:
    program = exported(Attention(shape.causal), shape.inputs(device))
    return torch._inductor.aoti_compile_and_package(program, package_path=path)


def their_contenders(shape: Shape) -> dict[str, Contender]:
    """Each way in which the installed release's operators serve the shape."""
    importlib.import_module("executorch.backends.cuda.triton.kernels.sdpa")
    ops, group = torch.ops.triton, shape.heads // shape.kv_heads
    sdpa = functools.partial(ops.sdpa, is_causal=shape.causal)
    # Its support for grouped heads is no older than its split-K operator.
    is_recent = hasattr(ops, "sdpa_decode_splitk")

    def as_it_is(op: Callable[..., Tensor]) -> Contender:
        return lambda q, k, v: functools.partial(op, q, k, v, enable_gqa=group > 1)

    def heads_repeated(q: Tensor, *kv: Tensor) -> Callable[[], Tensor]:
        return functools.partial(sdpa, q, *(x.repeat_interleave(group, 1) for x in kv))

    def group_as_rows(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
        return lambda: sdpa(q.view(1, shape.kv_heads, group, -1), k, v).view_as(q)

    found: dict[str, Contender] = {}
    if group == 1 or is_recent:
        found["sdpa"] = as_it_is(sdpa)
    if group > 1:
        found["sdpa, heads repeated"] = heads_repeated
    if group > 1 and shape.queries == 1:
        found["sdpa, group as rows"] = group_as_rows
    if is_recent and shape.queries == 1:
        found["sdpa_decode_splitk"] = as_it_is(ops.sdpa_decode_splitk)
    return found


def is_right(contender: Contender, shape: Shape, inputs: Inputs, allowed: float) -> bool:
    rows = torch.linspace(0, shape.queries - 1, CHECKED_ROWS).long().unique().to(inputs[0].device)
    truth, plain = (
        reference(*inputs, dtype=x, rows=rows, causal=shape.causal)[0]
        for x in (torch.float64, DTYPE)
    )
    error, limit = error_and_limit(contender(*inputs)()[:, :, rows], truth, plain)
    return error <= max(limit, allowed)


def input_sets(shape: Shape, device: torch.device) -> list[Inputs]:
    """Decoding goes round so many that it reads memory, as in a model, and not the L2 cache."""
    count = 1
    if shape.queries == 1 and device.type == "cuda":
        read = 2 * shape.kv_heads * shape.keys * shape.dim * DTYPE.itemsize
        count += L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size // read
    return [shape.inputs(device) for _ in range(count)]


def race_shape(shape: Shape, path: str, device: torch.device) -> dict[str, float | None]:
    """Each contender's seconds per call, or None if its result is wrong."""
    # The default runner waits on events, which a CUDA graph cannot capture.
    package = torch._inductor.aoti_load_package(path, run_single_threaded=True)
    contenders = {"heedful": lambda *x: functools.partial(package, *x)} | their_contenders(shape)
    sets, timers = input_sets(shape, device), {}
    for name, contender in contenders.items():
        # The check also tunes and loads it, which a graph's capture could not.
        if is_right(contender, shape, sets[0], 0 if name == "heedful" else THEIR_TOLERANCE):
            timers[name] = timing.make_timer([contender(*x) for x in sets], device)
    times = {name: statistics.median(x) for name, x in timing.race(timers, ROUNDS).items()}
    return dict.fromkeys(contenders) | times


def race(shapes: dict[str, Shape], jobs: int, device: torch.device) -> None:
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{index}.pt2" for index in range(len(shapes))]
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            list(
                pool.map(functools.partial(compile_package, device=device), shapes.values(), paths)
            )
        print("| shape | heedful, us | ExecuTorch, us | its best operator | speed-up | wrong |")
        print("|---" * 6 + "|")
        for (name, shape), path in zip(shapes.items(), paths, strict=True):
            times = race_shape(shape, path, device)
            wrong = "; ".join(contender for contender, x in times.items() if x is None)
            ours, figures = times.pop("heedful"), [""] * 4
            right = [(x, contender) for contender, x in times.items() if x is not None]
            if ours and right:
                theirs, best = min(right)
                figures = [f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", best, f"{theirs / ours:.2f}"]
            else:
                failed.append(name)
            print(f"| {' | '.join([name, *figures, wrong])} |", flush=True)
    if failed:
        raise SystemExit(f"wrong results left nothing to compare on: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("lower", help="write attention.pte").add_argument("folder", type=Path)
    commands.add_parser("check", help=f"run a .pte with a cache for {STEPS} steps")
    racing = commands.add_parser("race", help="check and time both sides' kernels")
    racing.add_argument("--shape", default="", help="only those with this in their name")
    racing.add_argument("--jobs", type=int, default=4, help="packages to compile at a time")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("ExecuTorch's CUDA back end needs a GPU")
    if importlib.util.find_spec("executorch") is None:
        parser.error("executorch is not installed")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    # The wheel brings the serializer's compiler, but `pip install --target` leaves it off the PATH.
    os.environ.setdefault("FLATC_EXECUTABLE", str(resources.files("executorch.data.bin") / "flatc"))
    if given.command == "lower":
        write_pte(given.folder, DEVICE)
    elif given.command == "check":
        check_cache(DEVICE)
    elif given.jobs < 1:
        parser.error(f"--jobs: expected at least 1, found {given.jobs}")
    elif shapes := {name: x for name, x in SHAPES.items() if given.shape in name}:
        race(shapes, given.jobs, DEVICE)
    else:
        parser.error(f"--shape: expected a part of one of {list(SHAPES)}, found {given.shape!r}")


if __name__ == "__main__":
    main()
