"""The back ends. Each is a module with `why_not` and four kinds of plan.

`why_not` returns the reason that it cannot serve a problem, or None. `plan`, `plan_append`,
`plan_training` and `plan_backward` each return a function that serves every call with that
problem's signature (see also `growth`), and keeps none of its tensors alive.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from heedful._spec.call import Tensors
from heedful._spec.gradients import Gradients, Results
from heedful._spec.kv_source import Addition, Store

AppendPlan = Callable[[Tensor, Tensor, Store, Addition], None]
Result = tuple[Tensor, Tensor | None]
Plan = Callable[..., Result]  # takes `Tensors`, and over a cache also its `Store`
# Also takes dropout's seed, and returns the output, the statistics and any remainder.
TrainingPlan = Callable[[Tensors, Tensor | None], tuple[Tensor, Tensor, Tensor | None]]
ForwardPlan = Callable[..., Any]  # either of these two
BackwardPlan = Callable[[Tensors, Results], Gradients]
