"""The portable kernels' tiles on GPUs that they have not been measured on.

Each is the largest of the usual ones that compiles within the shared memory with few spills.
"""

import torch

from heedful._runtime.gpu import Gpu, gpu_of
from heedful._spec.problem import Problem

Tile = tuple[int, int, int, int]  # rows, keys, warps and stages

# By head dim: up to 64, 128, 256 and 512. Split-K has tiles for few rows and for many.
_AMPERE = {
    "forward": [(128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 8, 2)],
    "backward": [(128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 8, 2), (32, 32, 8, 2)],
    "few": [(16, 128, 4, 3), (16, 128, 4, 3), (16, 64, 4, 3), (16, 32, 4, 3)],
    "many": [(64, 128, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2), (32, 32, 4, 2)],
}
_BLACKWELL = _AMPERE | {
    "backward": [(128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 4, 2), (32, 32, 8, 2)],
    "many": [(64, 128, 4, 3), (64, 64, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3)],
}
_CONSUMER = {
    "forward": [(128, 64, 4, 3), (128, 64, 8, 2), (64, 32, 4, 2), (32, 16, 4, 2)],
    "backward": [(128, 32, 8, 3), (64, 32, 4, 3), (64, 16, 4, 2), (32, 16, 8, 1)],
    "few": [(16, 64, 4, 3), (16, 64, 4, 3), (16, 32, 4, 3), (16, 16, 4, 3)],
    "many": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2), (32, 16, 4, 2)],
}
_CDNA = {
    "forward": [(128, 64, 4, 2), (128, 64, 8, 2), (64, 32, 4, 2), (64, 16, 4, 1)],
    "backward": [(64, 64, 4, 2), (64, 64, 4, 1), (64, 32, 4, 2), (32, 16, 8, 1)],
    "few": [(16, 64, 4, 2), (16, 64, 4, 2), (16, 32, 4, 2), (16, 32, 4, 1)],
    "many": [(64, 64, 4, 2), (64, 64, 4, 2), (64, 32, 4, 2), (32, 16, 4, 2)],
}
_RDNA = {
    "forward": [(128, 32, 8, 1), (128, 16, 8, 1), (32, 32, 8, 1), (32, 16, 8, 1)],
    "backward": [(128, 16, 8, 1), (32, 16, 8, 1), (16, 32, 8, 1), (32, 16, 8, 1)],
    "few": [(16, 64, 4, 1), (16, 64, 4, 1), (16, 32, 8, 1), (16, 32, 8, 1)],
    "many": [(32, 64, 4, 1), (32, 64, 8, 1), (16, 32, 8, 1), (16, 32, 8, 1)],
}
_CDNA_FLOAT32 = {kernel: [*tiles[1:], (16, 16, 1, 1)] for kernel, tiles in _CDNA.items()}
_SCALAR = {
    "forward": [(64, 32, 8, 2), (32, 32, 8, 2), (32, 16, 8, 1), (16, 16, 8, 1)],
    "backward": [(32, 32, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1), (8, 16, 8, 1)],
    "few": [(16, 32, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2), (8, 16, 8, 1)],
    "many": [(32, 16, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2), (8, 16, 8, 1)],
}
# Three TF32 products hold each operand twice. Split-K uses none.
_TF32 = _SCALAR | {
    "forward": [(128, 32, 8, 2), (32, 32, 4, 2), (16, 32, 4, 1), (16, 16, 8, 1)],
    "backward": [(32, 32, 4, 2), (32, 16, 4, 1), (16, 16, 4, 1), (8, 16, 8, 1)],
}


def hinted_tile(problem: Problem, kernel: str, width: int) -> Tile | None:
    """None on Hopper and in the interpreter, which each kernel has its own rules for."""
    if is_measured(problem):
        return None
    family = _family_of(gpu_of(problem), problem.dtype == torch.float32)
    return family[kernel][max(width.bit_length() - 7, 0)]


def is_measured(problem: Problem) -> bool:
    """Hopper, and the interpreter that tests what runs there."""
    gpu = gpu_of(problem)
    return gpu.vendor == "interpreter" or (gpu.vendor, gpu.capability) == ("nvidia", (9, 0))


def _family_of(gpu: Gpu, float32: bool) -> dict[str, list[Tile]]:
    if not gpu.has_matrix_units:
        return _SCALAR
    if gpu.vendor == "amd" and gpu.wave == 64:
        return _CDNA_FLOAT32 if float32 else _CDNA
    if gpu.vendor == "amd":
        return _SCALAR if float32 else _RDNA
    if float32:
        return _TF32
    if gpu.shared_bytes < 2**17:
        return _CONSUMER
    return _AMPERE if gpu.capability < (10, 0) else _BLACKWELL
