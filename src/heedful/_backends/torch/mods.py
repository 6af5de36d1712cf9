"""The users' score and mask functions, on a block of rows and keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from heedful._mods.bounds import tile_tests
from heedful._mods.program import ARGUMENTS, NARROWINGS, READS, Program, Step, from_text
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import wide_dtype


@dataclass(frozen=True)
class Functions:
    """A program with what it reads. Every value has four dimensions, and only those that it needs.

    Methods take the rows' positions as `[batch, rows]`, and the keys' as in `Rules`.
    """

    program: Program
    variant: Variant
    tables: Tensor | None
    lookups: Tensor | None
    items: Tensor
    heads: Tensor
    wide: torch.dtype

    def of_items(self, items: slice) -> Self:
        return replace(self, items=self.items[items])

    def evaluate(self, result: int, positions: Tensor, keys: Tensor, **more: Tensor) -> Tensor:
        return self._run(self.program, [result], self._arguments(positions, keys) | more)[0]

    def bound(self, rows: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Whether the mask function may keep, and must keep, tiles with these firsts and lasts."""
        tests, lasts = tile_tests(self.program), self._arguments(rows[1], keys[1])
        corners = self._arguments(rows[0], keys[0])
        corners |= {"q_last": lasts["q_idx"], "kv_last": lasts["kv_idx"]}
        return self._run(tests.program, [tests.may_keep, tests.must_keep], corners)

    def ask_mask(self, positions: Tensor, keys: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the mask function keeps, and where it is sound, if it can be otherwise."""
        steps = [x for x in (self.program.keep, self.program.sound) if x is not None]
        kept, *sound = self._run(self.program, steps, self._arguments(positions, keys))
        return kept, sound[0] if sound else None

    def backpropagate_(
        self, d_scores: Tensor, scores: Tensor, positions: Tensor, keys: Tensor,
        d_tables: Tensor | None,
    ) -> None:  # fmt: skip
        """From the gradient of the score function's result to that of `scores`, its argument."""
        program = self.program
        if program.d_score is None:
            raise UnsupportedError(f"score_mod: has no derivative: {program.why_no_gradient}")
        shares = () if d_tables is None else program.shares
        if not shares and program.steps[program.d_score].operation == "d_result":
            return
        arguments = self._arguments(positions, keys) | {"score": scores, "d_result": d_scores}
        d_score, *parts = self._run(program, [program.d_score, *sum(shares, ())], arguments)
        hidden = d_scores == 0  # where the derivative may be anything
        for place, inside, gradient in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            assert d_tables is not None
            place, inside = torch.broadcast_tensors(place, inside)
            sums = gradient.masked_fill(hidden, 0).sum_to_size(place.shape)
            _add_at(d_tables, place.where(inside, 0).flatten(), sums.where(inside, 0).flatten())
        d_scores.copy_(d_score.masked_fill(hidden, 0))

    def _arguments(self, positions: Tensor, keys: Tensor) -> dict[str, Tensor]:
        return {
            "b": self.items[:, None, None, None],
            "h": self.heads[None, :, None, None],
            "q_idx": positions[:, None, :, None],
            "kv_idx": keys if keys.dim() == 4 else keys[(None,) * (4 - keys.dim())],
        }

    def _run(
        self, program: Program, results: list[int], arguments: Mapping[str, Tensor]
    ) -> list[Tensor]:
        places, values = program.needed_for(*results), dict[int, Tensor]()
        last_use = {x: place for place in places for x in program.steps[place].operands}
        for place in places:
            step = program.steps[place]
            if step.operation in ARGUMENTS:
                values[place] = arguments[step.operation]
            else:
                values[place] = self._step(step, [values[x] for x in step.operands])
            for x in set(step.operands).difference(results):
                if last_use[x] == place:  # it may be as large as the block's scores
                    del values[x]
        return [values[x] for x in results]

    def _step(self, step: Step, operands: list[Tensor]) -> Tensor:
        name, value = step.operation, step.value
        dtype = {"bool": torch.bool, "int": torch.int64, "float": self.wide}[step.kind]
        if name == "number":
            value = (self.variant.mod_integers if step.kind == "int" else self.variant.mod_floats)[
                value
            ]
        if name in ("number", "constant"):
            if step.kind == "float" and abs(value) > torch.finfo(dtype).max:
                value *= torch.inf
            return torch.full((1, 1, 1, 1), value, dtype=dtype, device=self.heads.device)
        if name in READS:
            (place, inside), flat = operands, self.tables if name == "table" else self.lookups
            assert flat is not None
            return flat[place.where(inside, 0)].to(dtype)
        if name == "cast" or name in NARROWINGS:
            return operands[0].to(dtype if name == "cast" else getattr(torch, name)).to(dtype)
        if name in ("floor_divide", "remainder"):
            operands[1] = operands[1].masked_fill(operands[1] == 0, 1)
        return getattr(torch.ops.aten, name)(*operands)  # type: ignore[no-any-return]


def functions_of(tensors: Tensors, variant: Variant, first_item: int) -> Functions | None:
    if variant.mods is None:
        return None
    q, program = tensors.q, from_text(variant.mods)
    items, heads = (torch.arange(size, device=q.device) for size in q.shape[:2])
    captured = tensors.tables, tensors.lookups
    return Functions(program, variant, *captured, items + first_item, heads, wide_dtype(q.dtype))


def _add_at(sums: Tensor, places: Tensor, terms: Tensor) -> None:
    """By the operation whose order of additions is fixed on this device."""
    if sums.is_cpu:
        sums.index_add_(0, places, terms.to(sums.dtype))
    else:
        sums.index_put_((places,), terms.to(sums.dtype), accumulate=True)
