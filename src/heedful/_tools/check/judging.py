"""Run one case on one target, in this process."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from heedful._tools.bench.run import describe, result_of_error
from heedful._tools.check.case import Case
from heedful._tools.check.comparing import find_excess
from heedful._tools.check.targets import Target

STATUSES = ("pass", "fail", "unsupported", "not run")
_FORM = """\
form = (*q.shape[:-1], v.shape[-1]), q.dtype, q.device
assert (out.shape, out.dtype, out.device) == form, "out has the wrong shape, dtype or device"\
"""


@dataclass(frozen=True)
class Verdict:
    status: str
    reason: str = ""
    reproduction: str | None = None
    raised: bool = False  # which may have left a GPU unusable


@dataclass(frozen=True)
class Trial:
    case: Case
    target: Target
    device: str
    dtype: str

    def steps(self) -> list[str]:
        opening, closing = self.case.opening(self.device, self.dtype), self.case.closing()
        if self.device == "cpu":
            return [opening, _FORM, closing]
        if self.device != "cuda":
            opening = f'torch.cuda.set_device("{self.device}")\n{opening}'
        wait = "torch.cuda.synchronize()"  # a kernel's fault is raised only then
        return [f"{opening}\n{wait}", _FORM, f"{closing}\n{wait}" if closing else ""]

    def script(self, steps: list[str], comparison: str = "") -> str:
        body = self.target.forced("\n".join(filter(None, steps)))
        script = f"{self.target.header}\n{body}\n{comparison}".strip()
        # At Python's prompt, only a blank line ends a block.
        return re.sub(r"^( .*\n)(?=\S)", r"\1\n", script, flags=re.MULTILINE)


def judge(trial: Trial) -> Verdict:
    case, steps, names = trial.case, trial.steps(), dict[str, Any]()
    if reason := case.why_not(torch.device(trial.device)):
        return Verdict("not run", reason)
    with _same_mode_afterwards(), warnings.catch_warnings(record=True, action="always") as warned:
        exec(trial.target.header, names)
        done: list[str] = []
        try:
            for step in steps:
                exec(trial.target.forced(step) if step else "", names)
                done += [] if step is _FORM else [step]
        except Exception as error:  # the target may be anyone's code
            script = trial.script([*done, step])
            return _verdict_on(error, case, [str(x.message) for x in warned], script)
        else:
            excess = find_excess(case, names) if case.compared else None
        finally:
            names.clear()  # `randn` refers back to them, which would keep large tensors alive
    if excess is None:
        return Verdict("pass")
    return Verdict("fail", excess.reason, trial.script(done, excess.code))


def _verdict_on(error: Exception, case: Case, warned: list[str], script: str) -> Verdict:
    if isinstance(error, AssertionError):
        return Verdict("fail", describe(error).removeprefix("AssertionError: ") or "assert", script)
    is_large = case.gpu_gib or case.cpu_gib
    if is_large and (isinstance(error, torch.OutOfMemoryError) or "can't allocate" in str(error)):
        return Verdict("not run", "the memory ran out")
    if case.refusal and case.refusal in str(error).lower():
        return Verdict("unsupported", describe(error))
    refusal = result_of_error(error, warned)
    if refusal.status == "unsupported" and not isinstance(error, ModuleNotFoundError):
        return Verdict("unsupported", refusal.reason)
    return Verdict("fail", describe(error), script, raised=True)


@contextlib.contextmanager
def _same_mode_afterwards() -> Iterator[None]:
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        if torch.are_deterministic_algorithms_enabled() != mode:
            torch.use_deterministic_algorithms(mode, warn_only=warn_only)
