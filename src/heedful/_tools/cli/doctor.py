"""Show what this machine has, which back ends can use it, and what needs mending."""

import argparse
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from heedful import __version__
from heedful._backends.vulkan import configs as vulkan_configs
from heedful._backends.vulkan import find_adapters
from heedful._dispatch.choice import BACKENDS
from heedful._runtime import gpu
from heedful._runtime.choosing import is_current
from heedful._runtime.tuning import store
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import check_call
from heedful._tools.cli.terminal import printable
from heedful._tools.search.saving import why_read_only


class Line(NamedTuple):
    text: str
    is_fault: bool = False


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", x) for x in range(torch.cuda.device_count())]
    sections = {
        "Versions": _versions(),
        **{f"Device {x}": _device(x) for x in (*gpus, torch.device("cpu"))},
        "Vulkan adapters": _adapters(),
        "What Triton needs to launch a kernel": _build_tools(needed=bool(gpus)),
        "Tuning": _tuning(),
    }
    faults = 0
    for title, lines in sections.items():
        print(title)
        for text, is_fault in lines:
            print(" !" if is_fault else "  ", printable(text))
            faults += is_fault
    print(f"{faults} to mend, marked with !" if faults else "Nothing to mend.")
    return int(faults > 0)


def _versions() -> Iterator[Line]:
    yield Line(f"heedful {__version__}")
    yield Line(f"Python {platform.python_version()}, on {platform.system()} {platform.machine()}")
    builds = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    build = next((f"{name} {x}" for name, x in builds.items() if x), "neither CUDA nor ROCm")
    yield Line(f"torch {torch.__version__}, built for {build}")
    # PyTorch's builds bring Triton under several names.
    provided = metadata.packages_distributions()
    for name in ("triton", "transformers", "wgpu"):
        found = [metadata.version(x) for x in provided.get(name, ())]
        yield Line(f"{name} {found[0]}" if found else f"{name} is not installed")


def _device(device: torch.device) -> Iterator[Line]:
    try:
        probe = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=device)
    except RuntimeError as error:
        yield Line(f"PyTorch cannot use it: {str(error).strip().splitlines()[0]}", True)
        return
    if device.type == "cuda" and (found := gpu.describe(device)):
        memory = torch.cuda.get_device_properties(device).total_memory
        yield Line(
            f"{found.name}, capability {'.'.join(map(str, found.capability))}, "
            f"{memory / 2**30:.0f} GiB, {found.shared_bytes // 1024} KiB of shared memory"
        )
    problem = check_call(Tensors(probe, probe, probe), Variant())
    for name, backend in BACKENDS.items():
        yield Line(f"{name}: {backend.why_not(problem) or 'usable'}")


def _adapters() -> Iterator[Line]:
    if isinstance(found := find_adapters(), str):
        yield Line(f"none: the back end {found}")
    else:
        yield from (Line(f"{adapter}, {adapter.driver}") for adapter in found)


def _build_tools(needed: bool) -> Iterator[Line]:
    unneeded = "" if needed else "; only a GPU needs it"
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if compiler := next(filter(None, map(shutil.which, names)), None):
        yield Line(f"C compiler: {compiler}")
    else:
        advice = "install one, or set CC"
        yield Line(f"C compiler: {' or '.join(names)} is missing: {advice}{unneeded}", needed)
    if (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        yield Line(f"Python's headers: {header.parent}")
    else:
        advice = "install Python's development package, such as python3-dev"
        yield Line(f"Python's headers: {header} is missing: {advice}{unneeded}", needed)


def _tuning() -> Iterator[Line]:
    path = store.cache_path()
    try:
        entries = store.read(path)
    except store.UnusableError as error:
        yield Line(f"{error}. It is not used: move it away, or set HEEDFUL_CACHE_DIR.", True)
    else:
        yield Line(f"cache: {path}")
        yield Line(_count(entries) if entries else "no entries; heedful tune adds them")
        if reason := why_read_only(path):
            yield Line(f"heedful tune cannot save there: {reason}")


def _count(entries: store.Entries) -> str:
    shaders = vulkan_configs.source_digest()
    current = [x for key, x in entries.items() if is_current(key) or key.source == shaders]
    counts = {
        "with a quicker config": sum(x.config is not None for x in current),
        "unfinished": sum(not x.finished for x in current),
        "for another compiler or kernel source": len(entries) - len(current),
    }
    devices = "; ".join(sorted({key.device for key in entries}))
    details = ", ".join(f"{number:,} {what}" for what, number in counts.items())
    return f"{len(entries):,} in all, for {devices}: {details}"
