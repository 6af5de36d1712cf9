"""Export Whisper and Voxtral to standalone packages, check them, and time them beside eager."""

import argparse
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

import torch
import transformers
from export_matrix_models import MODELS, WEIGHTS, Cell, Part, build, in_float32
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.export import ExportedProgram

from heedful._tools.bench import timing
from heedful.export import replace_sdpa, standalone

MOST_ERROR = 2  # times eager's
COLUMNS = (
    "model", "cell", "part", "weights", "layers", "nodes", "error", "eager's",
    "eager ms", "package ms", "verdict",
)  # fmt: skip

Row = dict[str, str]
parts_of = functools.lru_cache(maxsize=1)(build)


def exported(part: Part) -> tuple[ExportedProgram, int]:
    """The standalone program, and how many attention nodes it has."""
    program = torch.export.export(part.module, part.inputs[0], dynamic_shapes=part.dynamic)
    program, replaced, left = replace_sdpa(program)
    if left or not replaced:
        raise RuntimeError(f"{len(replaced)} SDPA nodes were replaced, and these were left: {left}")
    return standalone(program), len(replaced)


def package_path(folder: str, cell: Cell, part: str) -> Path:
    return Path(folder, f"{cell.model}-{cell.weights}-{part}.pt2")


@torch.no_grad()
def compile_cell(folder: str, cell: Cell) -> dict[str, int] | str:
    """Each part's number of attention nodes, or what went wrong."""
    nodes = {}
    try:
        for name, part in parts_of(cell).items():
            program, nodes[name] = exported(part)
            path = str(package_path(folder, cell, name))
            torch._inductor.aoti_compile_and_package(program, package_path=path)
    except Exception as error:
        return reported(error)
    return nodes


def reported(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}"


@torch.no_grad()
def errors(part: Part, package: Callable[..., Tensor]) -> tuple[float, float]:
    """The package's and eager's distance from float32, on the package's worst input."""
    precise, found = in_float32(part.module), []
    for inputs in part.inputs:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = precise(*(x.float() if x.is_floating_point() else x for x in inputs))
        ours, eager = package(*inputs), part.module(*inputs)
        if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
            raise RuntimeError(f"the package returned {ours.dtype} of shape {list(ours.shape)}")
        distances = ((x - truth).norm() / truth.norm() for x in (ours, eager))
        found.append(tuple(x.nan_to_num(torch.inf, torch.inf).item() for x in distances))
    return max(found, key=lambda pair: (not is_right(*pair), pair[0] / pair[1]))


def is_right(error: float, eager_error: float) -> bool:
    return error <= MOST_ERROR * eager_error < 1


@torch.no_grad()
def measure(part: Part, path: Path, rounds: int) -> Row:
    package = torch._inductor.aoti_load_package(str(path))
    error, eager_error = errors(part, package)
    row = {"error": f"{error:.1e}", "eager's": f"{eager_error:.1e}"}
    if not is_right(error, eager_error):
        return row | {"verdict": "WRONG"}
    inputs = part.inputs[-1]
    timers = {
        name: timing.wall_timer(functools.partial(run, *inputs), inputs[0].device)
        for name, run in (("eager ms", part.module), ("package ms", package))
    }
    for name, seconds in timing.race(timers, rounds).items():
        row[name] = f"{statistics.median(seconds) * 1e3:,.2f}"
    return row | {"verdict": "ok"}


def cell_rows(folder: str, cell: Cell, nodes: dict[str, int] | str, rounds: int) -> Iterator[Row]:
    labels = {"model": cell.model, "cell": cell.weights}
    if isinstance(nodes, str):
        yield labels | {"verdict": nodes}
        return
    for name, part in parts_of(cell).items():
        path = package_path(folder, cell, name)
        try:
            results = measure(part, path, rounds)
        except Exception as error:
            results = {"verdict": reported(error)}
        path.unlink()
        facts = {"weights": part.weights, "layers": part.layers, "nodes": str(nodes[name])}
        yield labels | {"part": name} | facts | results


def run_cells(cells: list[Cell], jobs: int, rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        compile_one = functools.partial(compile_cell, folder)
        if jobs == 1:
            compiled = map(compile_one, cells)
        else:
            # Every compiler ends before the first timing starts.
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
                compiled = pool.map(compile_one, cells)
        for cell, nodes in zip(cells, compiled, strict=True):
            for row in cell_rows(folder, cell, nodes, rounds):
                print(*row.values(), sep="; ", file=sys.stderr, flush=True)  # as progress
                yield row


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--layers", type=positive, help="keep at most so many in each part")
    parser.add_argument("--random", action="store_true", help="download no weights")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer, random weights")
    parser.add_argument("--jobs", type=positive, default=1, help="cells to compile at a time")
    parser.add_argument("--rounds", type=positive, default=5, help="of timing")
    given = parser.parse_args(command_line)
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cells = [
        Cell(model, weights, device, given.layers, given.random, given.tiny)
        for model, weights in dict.fromkeys(itertools.product(given.model, given.weights))
    ]
    rows = list(run_cells(cells, given.jobs, given.rounds))

    table = Table(*COLUMNS, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(row.get(column, "") for column in COLUMNS))
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    Console(width=200).print(table)
    if failed := sum(row["verdict"] != "ok" for row in rows):
        raise SystemExit(f"{failed} of {len(rows)} rows failed")


if __name__ == "__main__":
    main()
