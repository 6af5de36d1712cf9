"""The back ends. Each is a module with `why_not(problem)` and `plan(problem)`.

`why_not` returns the reason that it cannot serve a problem, or None. `plan` returns a function
that serves every call with that problem's signature, and keeps none of its tensors alive.
"""

from collections.abc import Callable

from torch import Tensor

from heedful._core.call import Tensors

Result = tuple[Tensor, Tensor | None]
Plan = Callable[[Tensors], Result]
