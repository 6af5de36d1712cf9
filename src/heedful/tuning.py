"""Tuning the calls that a program makes, and choosing a kernel's config by hand.

docs/tuning.md is the manual.
"""

import contextlib
from collections.abc import Iterator

import torch
from rich.console import Console

from heedful._backends.vulkan import configs as vulkan_configs
from heedful._dispatch.plans import forget_plans
from heedful._runtime.choosing import KERNELS
from heedful._runtime.tuning import lookup
from heedful._spec.options import count, flag, number
from heedful._tools.search.calls import Recorder
from heedful._tools.search.search import BUDGET
from heedful._tools.search.showing import search_and_show

__all__ = ["tune", "use_config"]


@contextlib.contextmanager
def tune(budget: float = BUDGET, *, again: bool = False) -> Iterator[None]:
    """Note this thread's calls inside the block, and at its end tune their kernels.

    The search runs in other processes, on scratch data. It prints its results to stderr, and saves
    them for this process and later ones. Compiled functions run eagerly inside the block.

    Args:
        budget: The most seconds that the search may take.
        again: Also search for the calls that were tuned before.
    """
    if not 0 < number("budget", budget) < 1e6:
        raise ValueError(f"budget: expected seconds above 0 and below 1e6, found {budget}")
    flag("again", again)
    with torch.compiler.set_stance("force_eager"), Recorder() as recorder:
        yield
    calls = recorder.calls()
    del recorder
    torch.cuda.empty_cache()  # the search needs that memory
    search_and_show(calls, budget, again, None, Console(stderr=True))


@contextlib.contextmanager
def use_config(kernel: str, /, **knobs: int) -> Iterator[None]:
    """Run a kernel with these values inside the block, in every thread, whatever was tuned.

    Its other knobs stay as the heuristic sets them. A call that cannot take the values raises.
    """
    if kernel not in (names := (*KERNELS, *vulkan_configs.KERNELS)):
        raise ValueError(f"kernel: expected one of {', '.join(names)}, found {kernel!r}")
    previous = dict(lookup.explicit)
    lookup.explicit[kernel] = {name: count(name, value) for name, value in knobs.items()}
    forget_plans()
    try:
        yield
    finally:
        lookup.explicit = previous
        forget_plans()
