"""What the host can know without waiting."""

import torch
from torch import Tensor


def is_free_to_read(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_cpu and type(x) is Tensor
