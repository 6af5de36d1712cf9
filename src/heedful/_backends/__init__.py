"""The back ends. Each is a module with `why_not`, `plan` and `plan_append`.

`why_not` returns the reason that it cannot serve a problem, or None. `plan` returns a function
that serves every call with that problem's signature, and keeps none of its tensors alive.
"""

from collections.abc import Callable

from torch import Tensor

from heedful._core.store import Addition, Store

AppendPlan = Callable[[Tensor, Tensor, Store, Addition], None]
Result = tuple[Tensor, Tensor | None]
Plan = Callable[..., Result]  # takes `Tensors`, and over a cache also its `Store`
