"""A case is source text, so the lines that reproduce a failure are the lines that were run."""

import inspect
import os
from dataclasses import dataclass

import torch

CALL = "out = sdpa(q, k, v{options})"


@dataclass(frozen=True)
class Case:
    """Its code may use `torch`, `sdpa`, `device`, `dtype` and `randn(*shape)`.

    After the code has run, `out` and the gradients are compared with float64, on whatever `q`, `k`,
    `v` and `mask` then hold. So `then` can narrow a large case to the part that is worth comparing.
    """

    kind: str
    name: str
    inputs: str
    options: str = ""  # SDPA's keywords
    call: str = CALL
    then: str = ""
    leaves: tuple[str, ...] = ()  # the inputs whose gradients are taken, as `dq` and so on
    d_out: str = "randn(*out.shape)"
    compared: bool = True
    dtype: str | None = None  # in place of the run's
    refusal: str | None = None  # a word of an error that PyTorch's documentation allows here
    gpus: int = 0
    gpu_gib: int = 0
    cpu_gib: int = 0  # for all the scores too, since a CPU that runs out kills a process

    @property
    def title(self) -> str:
        return f"{self.kind}: {self.name}"

    @property
    def keywords(self) -> str:
        return f", {self.options}" if self.options else ""

    def opening(self, device: str, dtype: str) -> str:
        """Up to the call. Numbers are drawn on the CPU, so that every device gets the same."""
        lines = [
            f'device, dtype = "{device}", torch.{self.dtype or dtype}',
            "randn = lambda *shape: torch.randn(shape).to(device, dtype)",
            "torch.manual_seed(0)",
            inspect.cleandoc(self.inputs),
        ]
        if self.leaves:
            names = ", ".join(self.leaves)
            lines.append(f"{names} = (x.detach().requires_grad_() for x in ({names}))")
        lines.append(inspect.cleandoc(self.call).replace("{options}", self.keywords))
        return "\n".join(lines)

    def closing(self) -> str:
        lines = []
        if self.leaves:
            found, names = ", ".join(f"d{x}" for x in self.leaves), ", ".join(self.leaves)
            lines.append(f"d_out = {self.d_out}")
            lines.append(f"{found} = torch.autograd.grad(out, ({names}), d_out)")
        return "\n".join([*lines, inspect.cleandoc(self.then)]).strip()

    def why_not(self, device: torch.device) -> str | None:
        """Why this machine cannot run it."""
        on_gpu = device.type == "cuda"
        if self.gpus > (torch.cuda.device_count() if on_gpu else 0):
            return "it needs a GPU" if self.gpus == 1 else f"it needs {self.gpus} GPUs"
        needed = self.gpu_gib if on_gpu else self.cpu_gib
        if needed and needed * 2**30 > _free_bytes(device):
            return f"it needs {needed} GiB of free memory"
        return None


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if "SC_AVPHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return 0
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def normal(q: tuple[int, ...], k: tuple[int, ...] | None = None, v_dim: int | None = None) -> str:
    """The line that draws inputs of these shapes."""
    k = k or q
    return f"q, k, v = randn{q}, randn{k}, randn{(*k[:-1], v_dim or k[-1])}\n"


def ramp(q_len: int, k_len: int, dim: int = 8) -> str:
    """Equal scores, and j in row j of `v`: an output is the mean of its visible keys' indices."""
    return normal((1, 2, q_len, dim), (1, 2, k_len, dim)) + (
        f"q.zero_(), v.copy_(torch.arange({k_len})[:, None])\n"
    )


def lower_triangle(q_len: int, k_len: int) -> str:
    return f"mask = torch.ones({q_len}, {k_len}, dtype=torch.bool, device=device).tril()\n"
