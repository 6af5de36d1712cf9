"""The configs that a kernel may take for one call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Knobs = Mapping[str, int]  # some fields of a config
C = TypeVar("C")  # a frozen dataclass


def _always(config: Any) -> bool:
    return True


@dataclass(frozen=True)
class Space(Generic[C]):
    """
    Args:
        defaults: The heuristic's choice, then ever smaller ones in case it does not fit.
        values: Of each field that may be tuned, in rising order.
        seeds: Other configs that a search starts from, such as the tiny ones.
        allows: Whether the kernel is right with these values together.
        is_promising: Whether they are worth compiling, by estimates of memory and registers.
    """

    defaults: Sequence[C]
    values: Mapping[str, Sequence[int]]
    seeds: Sequence[Knobs] = ()
    allows: Callable[[C], bool] = _always
    is_promising: Callable[[C], bool] = _always

    def knobs_of(self, config: C) -> dict[str, int]:
        return {name: int(getattr(config, name)) for name in self.values}

    def configure(self, knobs: Knobs) -> C:
        """The heuristic's config with these changes. Raises `ValueError` if that is not allowed."""
        hinted: Any = self.defaults[0]
        for name, value in knobs.items():
            if name not in self.values:
                raise ValueError(f"expected one of {', '.join(self.values)}, found {name!r}")
            known = {*self.values[name], *(int(getattr(x, name)) for x in self.defaults)}
            if value not in known:
                raise ValueError(f"{name}: expected one of {sorted(known)}, found {value!r}")
        typed = {name: type(getattr(hinted, name))(value) for name, value in knobs.items()}
        config: C = dataclasses.replace(hinted, **typed)
        if config not in self.defaults and not self.allows(config):
            raise ValueError(f"{spell(self.knobs_of(config))} do not go together in this call")
        return config

    def first_candidates(self) -> list[Knobs]:
        return [*map(self.knobs_of, self.defaults), *self.seeds]

    def neighbours(self, knobs: Knobs) -> list[dict[str, int]]:
        """Each has one field moved by one step."""
        moved = []
        for name, values in self.values.items():
            below = [x for x in values if x < knobs[name]][-1:]
            above = [x for x in values if x > knobs[name]][:1]
            moved += [{**knobs, name: x} for x in below + above]
        return self.worth_trying(moved)

    def worth_trying(self, candidates: Sequence[Knobs]) -> list[dict[str, int]]:
        configs = []
        for knobs in candidates:
            try:
                configs.append(self.configure(knobs))
            except ValueError:
                continue
        return [self.knobs_of(x) for x in dict.fromkeys(configs) if self.is_promising(x)]


def doublings(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << step for step in range((most // least).bit_length()))


def spell(knobs: Knobs) -> str:
    return ", ".join(f"{name}={value}" for name, value in knobs.items())
