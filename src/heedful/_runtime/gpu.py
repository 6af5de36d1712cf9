"""What the two kernel back ends know about a device, and what neither of them can serve."""

import functools
import importlib.util
import math
import os
from dataclasses import dataclass

import torch

from heedful._spec.problem import Problem

# Positions and window sides are added in 32 bits.
MAX_LENGTH = 2**29
MAX_ROWS = 2**31 - 2**20


@dataclass(frozen=True)
class Gpu:
    vendor: str  # "nvidia", "amd", or "interpreter"
    capability: tuple[int, int]
    processors: int
    shared_bytes: int
    l2_bytes: int
    name: str = ""

    @property
    def wave(self) -> int:
        """The threads of a warp."""
        return 64 if self.vendor == "amd" and self.capability < (10, 0) else 32

    @property
    def has_matrix_units(self) -> bool:
        """That Triton uses. It leaves Turing's idle, and gfx10 has none."""
        if self.vendor == "amd":
            return self.capability[0] != 10
        return self.vendor != "nvidia" or self.capability >= (8, 0)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """The GPU behind a device, or None if Triton has nothing to run on there."""
    if interpreting() and device.type in ("cpu", "cuda"):
        return Gpu("interpreter", (0, 0), 1, 2**20, 2**20, "Triton's interpreter")
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    return Gpu(
        "amd" if torch.version.hip else "nvidia",
        (found.major, found.minor),
        found.multi_processor_count,
        getattr(found, "shared_memory_per_block_optin", 0) or found.shared_memory_per_block,
        found.L2_cache_size,
        # A MIG slice, or a laptop's version of a card, may go by the same name.
        f"{found.name}, {found.multi_processor_count} processors",
    )


def gpu_of(problem: Problem) -> Gpu:
    gpu = describe(problem.device)
    assert gpu is not None, "a back end plans only what its why_not accepted"
    return gpu


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_interpreted(problem: Problem) -> bool:
    return gpu_of(problem).vendor == "interpreter"


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def why_no_kernel(problem: Problem) -> str | None:
    if problem.needs_formula:
        return "serves neither forward-mode derivatives nor torch.func inside torch.compile"
    if problem.variant.dropout > 0 and problem.cache is not None:
        return "has no dropout over a cache"
    if describe(problem.device) is None:
        return f"needs a GPU, and the tensors are on {problem.device}"
    if not has_triton():
        return "needs the triton package, which is not installed"
    q, k = problem.tensors.q, problem.tensors.k
    if any(x.shape[0 if problem.packed else 2] > MAX_LENGTH for x in (q, k)):
        return f"takes at most {MAX_LENGTH:,} tokens in a row"
    if math.prod(q.shape[:-1]) + 2 * problem.batch * problem.heads > MAX_ROWS:
        return f"takes at most {MAX_ROWS:,} query rows over all heads"
    return None
