"""What every back end provides.

A plan is a function that serves all calls with its problem's signature, and keeps none of their
tensors alive. If it has an attribute `resized`, that makes the plans of its family: see `growth`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from heedful._spec.gradients import Gradients, Request, Results
from heedful._spec.kv_source import Addition, Store
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem
from heedful._spec.steps import Step

AppendPlan = Callable[[Tensor, Tensor, Store, Addition], None]
StepPlan = Callable[[Tensor, Tensor | None], Step]  # takes the boundaries and rows as given
Result = tuple[Tensor, Tensor | None]
Plan = Callable[..., Result]  # takes `Tensors`, and over a cache also its `Store`
# Also takes dropout's seed, and returns the output, the statistics and any remainder.
TrainingPlan = Callable[[Tensors, Tensor | None], tuple[Tensor, Tensor, Tensor | None]]
ForwardPlan = Callable[..., Any]  # either of these two
BackwardPlan = Callable[[Tensors, Results], Gradients]


class Backend(Protocol):
    """A back end is a package with these functions."""

    def why_not(self, problem: Problem, /) -> str | None:
        """The reason that it cannot serve the problem. The other functions may assume none."""

    def kernel_for(self, problem: Problem, /) -> str:
        """The name of the kernel that computes the output."""

    def plan(self, problem: Problem, /) -> Plan: ...

    def plan_append(self, problem: Problem, new: Addition, /) -> AppendPlan: ...

    def plan_step(self, problem: Problem, row_count: int, /) -> StepPlan:
        """The screening that comes before a packed step over a cache of so many rows."""

    def plan_training(self, problem: Problem, /) -> TrainingPlan: ...

    def plan_backward(
        self, problem: Problem, results: Results, request: Request, /
    ) -> BackwardPlan: ...
