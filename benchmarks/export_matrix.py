"""Export Whisper and Voxtral to standalone packages, check them, and time them beside SDPA's.

Each model's encoder and decoder is packaged at full depth, once with heedful and once with SDPA
left in place, and both are timed by the clock. The exit status is 1 if an SDPA node is left or a
package is wrong. If a download fails, the weights are random, and the rows say so.

`--weights int4-encoder` quantizes the encoder's linears with torchao, in groups of 32, and
`int4-packed` quantizes all but the vocabulary's, with HQQ.

A decoder takes 32 random tokens, one at a time. Whisper's has a cache of 448 slots, and is given
the keys and values of 1,500 frames. Voxtral's has 1,024 slots, of which audio fills 375. SDPA gets
every slot and a mask, as from a static cache in transformers.

A package's relative error, against transformers' model in float32 with the same weights and no
cache, may be twice that of the bfloat16 model in eager mode. On the tiny models, a softmax scale
that is 10% off breaks this rule.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from export_matrix_models import MODELS, PARTS, STEPS, WEIGHTS, Part, Recipe, build, in_float32
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch._inductor.utils import fresh_cache
from torch.export import ExportedProgram

from heedful._tools.bench import timing
from heedful.export import replace_sdpa, standalone

MOST_ERROR = 2  # times eager's
DECODING_BAR = 1.15  # the geometric mean of the speed-ups
SIDES = "heedful", "sdpa"
COLUMNS = (
    "model", "cell", "part", "weights", "layers", "error", "SDPA's", "eager's",
    "unit", "heedful", "SDPA", "speed-up", "verdict",
)  # fmt: skip


class Result(NamedTuple):
    verdict: str
    labels: tuple[str, str] = "", ""
    errors: tuple[float, ...] = ()  # of each side, and of eager mode
    seconds: tuple[float, ...] = ()  # of each side, for all the calls

    @property
    def speed_up(self) -> float:
        return self.seconds[1] / self.seconds[0]


def exported(part: Part, side: str) -> ExportedProgram:
    program = torch.export.export(part.module_for(side), part.calls[0])
    if side == "sdpa":
        return program
    program, _, left = replace_sdpa(program)
    if left:
        raise RuntimeError(f"these SDPA nodes were left: {left}")
    return standalone(program)


def package_path(folder: str, recipe: Recipe, side: str) -> str:
    return f"{folder}/{recipe.model}-{recipe.part}-{recipe.weights}-{side}.pt2"


@torch.no_grad()
def compile_package(folder: str, recipe: Recipe, side: str) -> str | None:
    """What went wrong, if anything."""
    path = package_path(folder, recipe, side)
    try:
        # Inductor's cache would keep a second copy of every package's weights on the disk.
        with contextlib.nullcontext() if recipe.tiny else fresh_cache():
            program = exported(build(recipe), side)
            torch._inductor.aoti_compile_and_package(program, package_path=path)
    except Exception as error:
        return reported(error)
    print("compiled", Path(path).stem, file=sys.stderr, flush=True)
    return None


def reported(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}"


def run_calls(part: Part, package: Callable[..., Tensor]) -> list[Tensor]:
    return [package(*inputs) for inputs in part.calls]


def errors_of(part: Part, packages: list[Callable[..., Tensor]]) -> tuple[float, ...]:
    """Each package's distance from float32, and then eager mode's."""
    wide = (x.float() if x.is_floating_point() else x for x in part.inputs)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        truth = in_float32(part.whole)(*wide)
    eager = part.whole(*part.inputs)
    results = [torch.cat(run_calls(part, x), 1) for x in packages]
    for result in results:
        if (result.shape, result.dtype) != (eager.shape, eager.dtype):
            raise RuntimeError(f"a package returned {result.dtype} of shape {list(result.shape)}")
    return tuple(((x - truth).norm() / truth.norm()).item() for x in (*results, eager))


@torch.no_grad()
def measure(folder: str, recipe: Recipe, rounds: int) -> Result:
    part, packages = build(recipe), []
    for side in SIDES:
        packages.append(torch._inductor.aoti_load_package(package_path(folder, recipe, side)))
        Path(package_path(folder, recipe, side)).unlink()
    labels, errors = (part.weights, part.layers), errors_of(part, packages)
    for error, verdict in zip(errors[:2], ("WRONG", "SDPA IS WRONG"), strict=True):
        if not error <= MOST_ERROR * errors[2] < 1:
            return Result(verdict, labels, errors)
    device = torch.device(recipe.device)
    timers = {
        side: timing.wall_timer(functools.partial(run_calls, part, package), device)
        for side, package in zip(SIDES, packages, strict=True)
    }
    seconds = map(statistics.median, timing.race(timers, rounds).values())
    return Result("ok", labels, errors, tuple(seconds))


def results_of(recipes: list[Recipe], jobs: int, rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        packages = list(itertools.product(recipes, SIDES))
        tasks = functools.partial(compile_package, folder), *zip(*packages, strict=True)
        if jobs == 1:
            failures = list(map(*tasks))
        else:
            # A process that ends frees its GPU memory, and all end before the first timing starts.
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
                failures = list(pool.map(*tasks))
        failed = {x: why for (x, _), why in zip(packages, failures, strict=True) if why}
        for recipe in recipes:
            try:
                found = failed.get(recipe)
                result = Result(found) if found else measure(folder, recipe, rounds)
            except Exception as error:
                result = Result(reported(error))
            progress = recipe.model, recipe.part, *cells_of(recipe.part, result)
            print(*progress, sep="; ", file=sys.stderr, flush=True)
            yield result


def cells_of(part: str, result: Result) -> list[str]:
    errors, speeds = [f"{x:.1e}" for x in result.errors] or [""] * 3, [""] * 4
    if result.seconds:
        figures = (1e3 * x if part == "encoder" else STEPS / x for x in result.seconds)
        unit = "ms" if part == "encoder" else "tokens/s"
        speeds = [unit, *(f"{x:,.2f}" for x in (*figures, result.speed_up))]
    return [*result.labels, *errors, *speeds, result.verdict]


def bars(rows: list[tuple[str, Result]]) -> Iterator[str]:
    """For rows that all passed. A bar is about the whole matrix, so each line tells its count."""
    least = min(result.speed_up for _, result in rows)
    yield f"none slower than SDPA, of {len(rows)} rows: {said(least >= 1)} (least {least:.2f})"
    if decoding := [result.speed_up for part, result in rows if part == "decoder"]:
        mean = statistics.geometric_mean(decoding)
        yield (
            f"decoding {DECODING_BAR} times as fast, in the geometric mean of {len(decoding)}: "
            f"{said(mean >= DECODING_BAR)} ({mean:.2f})"
        )


def said(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=positive, help="keep at most so many in each part")
    parser.add_argument("--random", action="store_true", help="download no weights")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer, random weights")
    parser.add_argument("--jobs", type=positive, default=1, help="packages to compile at a time")
    parser.add_argument("--rounds", type=positive, default=5, help="of timing")
    given = parser.parse_args(command_line)
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = device, given.layers, given.random, given.tiny
    rows = {
        (model, cell, part): Recipe(model, part, WEIGHTS[cell][PARTS.index(part)], *settings)
        for model, cell, part in itertools.product(given.model, given.weights, given.part)
    }
    recipes = list(dict.fromkeys(rows.values()))  # two cells have the same decoder
    results = dict(zip(recipes, results_of(recipes, given.jobs, given.rounds), strict=True))

    table = Table(*COLUMNS, box=box.MARKDOWN)
    for names, recipe in rows.items():
        table.add_row(*names, *cells_of(recipe.part, results[recipe]))
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    Console(width=220).print(table)
    if failed := sum(results[x].verdict != "ok" for x in rows.values()):
        raise SystemExit(f"{failed} of {len(rows)} rows failed")
    print(*bars([(x.part, results[x]) for x in rows.values()]), sep="\n")


if __name__ == "__main__":
    main()
