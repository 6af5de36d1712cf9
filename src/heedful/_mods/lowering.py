"""From a tape to a program. PyTorch resolves overloads and dtypes, and autograd differentiates."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heedful._mods.program import DIVISIONS, READS, Builder, Program, Share, needed_for, to_text
from heedful._mods.recorder import Recorder, UntraceableError, kind_of
from heedful._spec.errors import UnsupportedError
from heedful._spec.threads import in_new_thread


@functools.lru_cache(1024)
def lower(tape: tuple[Any, ...]) -> str:
    """The program's text, which is empty if the functions change nothing."""
    program = in_new_thread(lambda: _Replay(tape).program()).result()
    return "" if program.score is None and program.keep is None else to_text(program)


@functools.lru_cache(1024)
def last_dtype(tape: tuple[Any, ...]) -> torch.dtype:
    return in_new_thread(lambda: _Replay(tape).values[-1].dtype).result()


class _Replay:
    """Runs a tape on the recorder's tensors."""

    def __init__(self, tape: tuple[Any, ...]) -> None:
        self.recorder = recorder = Recorder()
        self.builder = builder = recorder.builder
        self.score = recorder.value(builder.argument("score"), torch.float32).requires_grad_()
        places = map(builder.argument, ("b", "h", "q_idx", "kv_idx"))
        self.values = [self.score, *(recorder.value(x, torch.int64) for x in places)]
        self.reads: list[tuple[Tensor, int]] = []  # of tables
        self.sure: set[int] = set()  # reads that are in range, and numbers that are not 0
        self.results: dict[str, Tensor] = {}
        for role, operation, arguments, keywords in tape:
            given = [self._argument(*x) for x in arguments]
            named = {name: self._argument(*x) for name, x in keywords}
            self.values.append(self._run(role, operation, given, named))

    def _argument(self, form: str, x: Any) -> Any:
        if form in ("integer", "nonzero", "real"):
            # With no dimensions, it takes part in the promotion of dtypes as a number does.
            dtype = torch.float32 if form == "real" else torch.int64
            step = self.builder.add("number", kind_of(dtype), value=x)
            if form == "nonzero":
                self.sure.add(step)
            return self.recorder.value(step, dtype, ())
        return self.values[x] if form == "symbol" else x

    def _run(self, role: str, operation: Any, given: list[Any], named: dict[str, Any]) -> Tensor:
        if operation == "result":
            self.results[role] = torch.as_tensor(given[0], device="cpu")
            return self.results[role]
        if isinstance(operation, tuple):
            return self._read(role, given, *operation[1:])
        name = (operation if isinstance(operation, str) else operation.__name__).strip("_")
        if isinstance(operation, str):
            operation = getattr(operator if operation.startswith("__") else Tensor, operation)
        # The values stay on the CPU, wherever the function asks for them.
        if "device" in named:
            named["device"] = "cpu"
        if name == "to":
            given = ["cpu" if isinstance(x, (str, torch.device)) else x for x in given]
        try:
            with self.recorder:
                result = operation(*given, **named)
        except UntraceableError as error:
            inner = "" if str(error) == name else f", which needs {error}"
            raise UnsupportedError(f"{role}: cannot trace {name}{inner}") from None
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise UnsupportedError(f"{role}: cannot trace {name}: {error}") from None
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"{role}: cannot trace {name}, which gives no tensor")
        return result

    def _read(
        self, role: str, given: list[Tensor], dtype: torch.dtype, repeats: tuple[bool, ...],
        is_sure: bool,
    ) -> Tensor:  # fmt: skip
        """`given` holds where the tensor starts, its sizes, and the indices."""
        builder, rank = self.builder, len(repeats)
        start, *others = map(self.recorder.step_of, given)
        zero, place, conditions = builder.constant(0), None, []
        for size, index, is_repeated in zip(others[:rank], others[rank:], repeats, strict=True):
            if (kind := builder.steps[index].kind) != "int":
                raise TypeError(f"{role}: expected integers as a tensor's indices, found a {kind}")
            if builder.steps[index].operation not in ("b", "h", "kv_idx"):  # never negative
                if not is_sure:
                    is_back, back = (
                        builder.apply("lt", index, zero),
                        builder.apply("add", index, size),
                    )
                    index = builder.apply("where", is_back, back, index)
                conditions.append(builder.apply("le", zero, index))
            conditions.append(builder.apply("lt", index, size))
            if not is_repeated and place is not None:
                place = builder.apply("add", builder.apply("mul", place, size), index)
            elif not is_repeated:
                place = index
        place = start if place is None else builder.apply("add", start, place)
        if dtype.is_floating_point:
            step = builder.add("table", "float", place, builder.all(*conditions))
            self.reads.append((self.recorder.value(step, dtype).requires_grad_(), step))
            return self.reads[-1][0]
        step = builder.add("lookup", "int", place, builder.all(*conditions))
        if is_sure:
            self.sure.add(step)
        step = builder.apply("int32", step) if dtype.itemsize <= 4 else step
        return self.recorder.value(builder.cast(step, kind_of(dtype)), dtype)

    def program(self) -> Program:
        builder, program = self.builder, Program(())
        if (kept := self.results.get("mask_mod")) is not None:
            if kept.dtype != torch.bool:
                raise TypeError(f"mask_mod: expected it to return a bool, found {kept.dtype}")
            keep, always = self.recorder.step_of(kept), builder.constant(True)
            sound = _soundness(builder, keep, self.sure)
            if keep != always:
                keep = builder.any(keep, builder.negate(sound))
                program = replace(program, keep=keep, sound=None if sound == always else sound)
        changed = self.results.get("score_mod")
        if changed is not None and changed is not self.score:
            score = builder.cast(self.recorder.step_of(changed), "float")
            bias = _added_to_score(builder, score)
            bias = None if bias is None else _nan_unless_sound(builder, bias, self.sure)
            program = replace(
                program, score=_nan_unless_sound(builder, score, self.sure), bias=bias
            )
            try:
                program = self._with_gradients(program, changed)
            except (UntraceableError, RuntimeError) as error:
                program = replace(program, why_no_gradient=str(error))
        return replace(program, steps=tuple(builder.steps))

    def _with_gradients(self, program: Program, changed: Tensor) -> Program:
        builder, step_of = self.builder, self.recorder.step_of
        if not changed.requires_grad:
            return replace(program, d_score=builder.constant(0.0))
        d_result = self.recorder.value(builder.argument("d_result"), changed.dtype, changed.shape)
        leaves = [self.score, *(x for x, _ in self.reads)]
        with self.recorder:
            d_score, *d_reads = torch.autograd.grad(changed, leaves, d_result, allow_unused=True)
        shares = tuple(
            Share(*builder.steps[step].operands, step_of(gradient))  # type: ignore[call-arg]
            for (_, step), gradient in zip(self.reads, d_reads, strict=True)
            if gradient is not None
        )
        return replace(program, d_score=step_of(0.0 if d_score is None else d_score), shares=shares)


def _added_to_score(builder: Builder, result: int) -> int | None:
    """The step that the function adds to the score, if that is all that it does."""
    step, score = builder.steps[result], builder.argument("score")
    if result == score:
        return builder.constant(0.0)
    if step.operation in ("add", "sub"):
        for own, other in [step.operands, step.operands[::-1]][: 1 + (step.operation == "add")]:
            if score not in needed_for(builder.steps, [other]):
                bias = _added_to_score(builder, own)
                if bias is not None:
                    return builder.apply(step.operation, bias, other)
    return None


def _nan_unless_sound(builder: Builder, result: int, sure: set[int]) -> int:
    if (sound := _soundness(builder, result, sure)) == builder.constant(True):
        return result
    return builder.apply("where", sound, result, builder.constant(math.nan))


def _soundness(builder: Builder, result: int, sure: set[int]) -> int:
    """A step that is false where the result needs an index out of range, or an integer over 0.

    It does not need what `where`, `&` or `|` discards, since functions guard their reads by those.
    """
    sound: dict[int, int] = {}
    always = builder.constant(True)
    for place in needed_for(builder.steps, [result]):
        operation, kind, operands, _ = builder.steps[place]
        own = builder.all(*(sound[x] for x in operands))
        if operation in READS and place not in sure:
            own = builder.all(own, operands[1])
        elif operation in DIVISIONS and operands[1] not in sure:
            own = builder.all(own, builder.apply("ne", operands[1], builder.constant(0)))
        elif own != always and operation == "where":
            condition, one, other = operands
            own = builder.all(
                sound[condition],
                builder.any(sound[one], builder.negate(condition)),
                builder.any(sound[other], condition),
            )
        elif own != always and kind == "bool" and operation in ("bitwise_and", "bitwise_or"):
            decides = [x if operation == "bitwise_or" else builder.negate(x) for x in operands]
            own = builder.any(own, *map(builder.all, (sound[x] for x in operands), decides))
        sound[place] = own
    return sound[result]
