"""Configs with the keys of PyTorch's attention benchmark. See docs/benchmarking.md."""

import contextlib
import difflib
import itertools
import json
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml

from heedful._tools.bench.cases import Case
from heedful._tools.bench.contenders import CONTENDERS
from heedful._tools.bench.sections import Section
from heedful._tools.results.files import InputError, read_bytes
from heedful._tools.results.records import PROVIDER_ALIASES

MOST_BYTES = 2**20
MOST_CASES = 100_000
MOST_SIZE = 2**29
DTYPES = ("bfloat16", "float16", "float32")
MODS: dict[str, dict[str, Any]] = {
    "noop": {},
    "causal": {"causal": True},
    "rel": {},
    "head_bias": {},
    "alibi": {"causal": True, "alibi": True},
    "sliding_window": {"causal": True, "window": 513},
    "document_mask": {"causal": True},
    "prefix_lm": {"causal": True, "prefix": 512},
    "softcap": {"causal": True, "softcap": 50.0},
}
DEFAULTS: dict[str, Any] = {
    "b": [2, 8, 16],
    "nh": ["16,16", "16,2"],
    "s": [512, 1024, 4096],
    "d": [64, 128],
    "mods": ["noop", "causal", "alibi", "sliding_window"],
    "backend": ["efficient"],
    "dtype": "bfloat16",
    "throughput": True,
    **dict.fromkeys(("dynamic", "calculate_bwd", "max_autotune", "decoding"), False),
    **dict.fromkeys(("kv_size", "save_path", "output_json_for_dashboard", "benchmark_name")),
}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    sections: list[Section]
    dtype: str
    out: str | None = None
    csv: str | None = None
    name: str | None = None
    path: Path | None = None  # a built-in suite has none


def read_config(path: Path, dtype: str | None, warn: Callable[[str], None]) -> Config:
    """`dtype` takes the place of the file's."""
    keys = _Keys(path, warn)
    own_dtype = keys.one("dtype", lambda x: _choice(x, DTYPES))
    dtype = dtype or own_dtype
    dynamic, backward, autotune, decoding, _ = (
        keys.one(x, _flag)
        for x in ("dynamic", "calculate_bwd", "max_autotune", "decoding", "throughput")
    )
    mods = keys.many("mods", lambda x: _choice(x, MODS))
    if decoding and (backward or "document_mask" in mods):
        raise InputError(f"{path}: decoding: cannot go with calculate_bwd or document_mask")
    by_bytes = keys.values["kv_size"] is not None
    axes: tuple[list[Any], ...] = (
        keys.many("kv_size" if by_bytes else "b", _size),
        keys.many("nh", _heads),
        keys.many("s", _size),
        keys.many("d", _size),
        mods,
    )
    if (count := math.prod(map(len, axes))) > MOST_CASES:
        raise InputError(f"{path}: its lists make {count:,} cases, and the limit is {MOST_CASES:,}")

    def cases() -> Iterator[Case]:
        for batch, (heads, kv_heads), length, dim, mod in itertools.product(*axes):
            if by_bytes:
                batch = batch * 2**20 // (2 * kv_heads * length * dim * itemsize)
            if batch:
                yield Case(batch, heads, kv_heads, length, dim, mod=mod, **MODS[mod], **common)

    itemsize = getattr(torch, dtype).itemsize
    common: dict[str, Any] = {"decoding": decoding, "dynamic": dynamic, "max_autotune": autotune}
    if not (forward := list(dict.fromkeys(cases()))):
        raise InputError(f"{path}: kv_size: too small for one sequence of any of these shapes")
    peers = tuple(
        dict.fromkeys(["heedful-flex", "flex", *keys.many("backend", provider_name, least=0)])
    )
    sections = [Section("decoding" if decoding else "forward", forward, peers, peers)]
    if backward:
        both = [replace(case, backward=True) for case in forward]
        sections.append(Section("backward", both, peers, peers))
    out, csv, name = (
        keys.one(x, _text) for x in ("output_json_for_dashboard", "save_path", "benchmark_name")
    )
    return Config(sections, dtype, out, csv, name, path)


def provider_name(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value.strip()):
        return value.strip()
    name = _choice(value, [*CONTENDERS, *PROVIDER_ALIASES], " or module:function")
    return PROVIDER_ALIASES.get(name, name)


class _Keys:
    """A config's values. A parser raises `ValueError` with what it expected."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self.values, seen = path, dict(DEFAULTS), set()
        for given, value in _read_pairs(path):
            key = given.strip().lower() if isinstance(given, str) else reprlib.repr(given)
            if key in seen:
                raise InputError(f"{path}: {reprlib.repr(key)} is given twice")
            seen.add(key)
            if key not in DEFAULTS:
                nearest = difflib.get_close_matches(key, DEFAULTS, 1, 0)[0]
                warn(f"{path}: unknown key {reprlib.repr(key)}; the nearest is '{nearest}'")
            elif not (value is None or (isinstance(value, str) and value.lower() in ("", "none"))):
                self.values[key] = value

    def one(self, key: str, parse: Callable[[Any], T]) -> T:
        return self._parse(key, parse, self.values[key])

    def many(self, key: str, parse: Callable[[Any], T], least: int = 1) -> list[T]:
        values = self.values[key] if isinstance(self.values[key], list) else [self.values[key]]
        if len(values) < least:
            raise InputError(f"{self._path}: {key}: expected at least one value")
        return [self._parse(key, parse, value) for value in values]

    def _parse(self, key: str, parse: Callable[[Any], T], value: Any) -> T:
        try:
            return parse(value)
        except ValueError as error:
            raise InputError(f"{self._path}: {key}: {error}") from error


class _Loader(yaml.SafeLoader):
    """Leaves integers as text, since YAML would read 024 as 20 and 1:30 as 90."""


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)


def _may_be_one_length(text: str) -> bool:
    """16,384 and 1,500 are as likely one length as two, but 64,128 and 512,768 are not."""
    if not re.fullmatch(r"\d{1,3},(?!128|256|512)\d{3}", text):
        return False
    thousands, rest = map(int, text.split(","))
    return thousands < 16 or rest < 100 or (1000 * thousands + rest) % 1024 == 0


def _refuse_grouped_digits(path: Path, config: yaml.MappingNode) -> None:
    for key, items in config.value:
        if str(key.value).strip().lower() == "s" and isinstance(items, yaml.SequenceNode):
            for a, b in itertools.pairwise(items.value):
                text, touch = f"{a.value},{b.value}", a.end_mark.index + 1 == b.start_mark.index
                if touch and _may_be_one_length(text):
                    raise InputError(
                        f"{path}: s: {text} on line {a.start_mark.line + 1} could be one number or "
                        "two; leave the comma out, or put a space after it"
                    )


def _read_pairs(path: Path) -> tuple[tuple[Any, Any], ...]:
    """Pairs, since a mapping would hide a key that is given twice."""
    content, pairs = read_bytes(path, MOST_BYTES), None
    try:
        if path.suffix.lower() == ".json":
            pairs = json.loads(content, object_pairs_hook=tuple)
        elif isinstance(node := yaml.compose(content, yaml.SafeLoader), yaml.MappingNode):
            pairs = tuple(_Loader("").construct_pairs(node, deep=True))
            _refuse_grouped_digits(path, node)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = re.sub(r'in "<byte string>", ', "at ", " ".join(str(error).split()))
        raise InputError(f"{path}: cannot be parsed: {cause}") from error
    if not isinstance(pairs, tuple) or not any(
        str(x).strip().lower() in DEFAULTS for x, _ in pairs
    ):
        raise InputError(f"{path}: expected a config with keys such as b, nh, s, d and mods")
    return pairs


def _expected(what: str, value: Any) -> ValueError:
    return ValueError(f"expected {what}, found {reprlib.repr(value)}")


def _choice(value: Any, names: Collection[str], more: str = "") -> str:
    if not isinstance(value, str) or value.strip().lower() not in names:
        raise _expected(f"one of {', '.join(names)}{more}", value)
    return value.strip().lower()


def _flag(value: Any) -> bool:
    return value if isinstance(value, bool) else _choice(value, ("true", "false")) == "true"


def _size(value: Any) -> int:
    number = value
    if isinstance(value, str):
        if re.fullmatch(r"0\d+", value.strip()):
            raise _expected("an integer with no leading zero and no comma in it", value)
        with contextlib.suppress(ValueError):
            number = int(value, 0)
    if type(number) is not int or not 1 <= number <= MOST_SIZE:
        raise _expected(f"an integer from 1 to {MOST_SIZE:,}", value)
    return number


def _heads(value: Any) -> tuple[int, int]:
    if not isinstance(value, str) or value.count(",") != 1:
        raise _expected('query and KV heads in quotes, such as "16,2"', value)
    heads, kv_heads = map(_size, value.split(","))
    if heads % kv_heads:
        raise _expected("query heads that are a multiple of the KV heads", value)
    return heads, kv_heads


def _text(value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or _CONTROL.search(value)):
        raise _expected("a line of text", value)
    return value
