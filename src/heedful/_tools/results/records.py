"""The result format: records of PyTorch's benchmark database, version 3. See docs/results.md."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from heedful._tools.results.commits import Rank
from heedful._tools.results.files import InputError, read_bytes, write_atomically
from heedful._tools.results.units import factor, unit_of

FORMAT = 1  # of what we put in `extra_info`
MOST_BYTES = 2**29
STATUSES = ("ok", "wrong", "unsupported", "failed")
_SPACE = re.compile(r"\s*")
_YEAR_5000 = 10**11  # a later timestamp is in milliseconds
# PyTorch's names for providers that we call otherwise.
PROVIDER_ALIASES = {"fav2": "flash", "og-eager": "sdpa", "fav3": "flash-attn"}


class Key(NamedTuple):
    """What makes two measurements comparable, on one kind of device."""

    provider: str
    variant: str
    shape: str  # "(B, Hq, Lq, Hkv, Lk, D)" in attention records
    dtype: str
    metric: str

    @property
    def passes(self) -> str:
        """`training` is both. The forward pass's other metrics do not name it."""
        return next((x for x in ("backward", "training") if self.metric.startswith(x)), "forward")


@dataclass(frozen=True)
class Setting:
    """Where and when a run was made. What a file does not say is empty."""

    device: str = ""
    commit: str = ""
    branch: str = ""
    timestamp: int = 0  # seconds
    versions: Mapping[str, str] = field(default_factory=dict)  # of libraries, and "driver"
    copy_rate: float | None = None  # bytes a second
    product_rate: float | None = None  # FLOPs a second in a large matrix product
    name: str = "heedful attention benchmark"
    commit_rank: Rank | None = None


@dataclass(frozen=True)
class Measurement:
    key: Key
    setting: Setting
    samples: tuple[float, ...]  # none unless the status is "ok"
    status: str = "ok"  # or "wrong", "unsupported", "failed"
    reason: str = ""
    flops: float | None = None  # with a latency: of the visible scores
    bytes: float | None = None  # with a latency: the least that the pass must read and write
    unit: str = ""  # of a metric that is not ours, where the file states it
    is_ours: bool = True  # and not a record of PyTorch's benchmark


def write(path: Path, measurements: Iterable[Measurement]) -> None:
    lines = ",\n".join(json.dumps(to_record(x)) for x in measurements)
    write_atomically(path, f"[\n{lines}\n]\n")


def read(path: Path) -> list[Measurement]:
    """Our files and PyTorch's: an array of records, one record, or one on each line."""
    content = read_bytes(path, MOST_BYTES)
    try:
        records = _parse(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON: {error}") from error
    if not records:
        raise InputError(f"{path}: holds no records")
    return [from_record(x, f"{path}: record {n}") for n, x in enumerate(records, 1)]


def _parse(content: bytes) -> list[Any]:
    text, decoder = content.decode(json.detect_encoding(content)), json.JSONDecoder()
    records: list[Any] = []
    end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        parsed, end = decoder.raw_decode(text, space.end())
        records += parsed if isinstance(parsed, list) else [parsed]
    return records


def to_record(x: Measurement) -> dict[str, Any]:
    key, setting = x.key, x.setting
    commit_time, commit_place = setting.commit_rank or (None, None)
    naming = {"operator_name": key.provider, "attn_type": key.variant}
    return {
        "schema_version": "v3",
        "timestamp": setting.timestamp,
        "head_sha": setting.commit,
        "head_branch": setting.branch,
        "benchmark": {
            "name": setting.name,
            "mode": "inference" if key.passes == "forward" else "training",
            "dtype": key.dtype,
            "extra_info": _as_text(
                **naming,
                shape=key.shape,
                arch=setting.device,
                copy_rate=setting.copy_rate,
                product_rate=setting.product_rate,
                commit_time=commit_time,
                commit_place=commit_place,
                heedful_format=FORMAT,
            ),
        },
        "model": {
            "name": f"{key.provider}_{key.variant}_{key.shape}",
            "type": "attention-benchmark",
            "origins": ["heedful"],
        },
        "dependencies": {name: {"version": value} for name, value in setting.versions.items()},
        "metric": {
            "name": key.metric,
            "benchmark_values": list(x.samples),
            "extra_info": _as_text(
                unit=unit_of(key.metric) or x.unit,
                status=x.status,
                reason=x.reason or None,
                flops=x.flops,
                bytes=x.bytes,
            ),
        },
    }


def _as_text(**values: object) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}


def from_record(record: Any, place: str) -> Measurement:
    root = _Section(record, place, "")
    benchmark, metric = root.section("benchmark"), root.section("metric")
    case, notes = benchmark.section("extra_info"), metric.section("extra_info")
    if (case.number("heedful_format") or 0) > FORMAT:
        raise case.error("heedful_format", f"at most {FORMAT}, or a newer heedful")
    if not metric.label("name"):
        raise metric.error("name", "the name of a metric")
    key, status = _key(root, benchmark, case, metric), notes.label("status") or "ok"
    status = status.lower() if status.lower() in STATUSES else status
    samples, unit = _samples_and_unit(metric, notes, unit_of(key.metric))
    if status == "ok" and not samples:
        status = "failed"
    return Measurement(
        key, _setting(root, benchmark, case), samples if status == "ok" else (), status,
        notes.text("reason"), notes.number("flops"), notes.number("bytes"), unit,
        is_ours=bool(case.text("heedful_format")),
    )  # fmt: skip


def _key(root: "_Section", benchmark: "_Section", case: "_Section", metric: "_Section") -> Key:
    variant, shape = case.label("attn_type"), case.label("shape") or case.label("input_config")
    provider = root.section("model").label("name").removesuffix(f"_{variant}_{shape}")
    dtype, name = benchmark.label("dtype").lower().removeprefix("torch."), metric.label("name")
    name = name.lower() if unit_of(name.lower()) else name
    return Key(PROVIDER_ALIASES.get(provider.lower(), provider), variant, shape, dtype, name)


def _setting(root: "_Section", benchmark: "_Section", case: "_Section") -> Setting:
    libraries, timestamp = root.section("dependencies"), int(root.number("timestamp") or 0)
    commit_time, commit_place = (int(case.number(x) or 0) for x in ("commit_time", "commit_place"))
    return Setting(
        case.label("arch") or root.first("runners").label("type") or case.label("device"),
        root.label("head_sha"),
        root.label("head_branch"),
        timestamp // 1000 if timestamp > _YEAR_5000 else timestamp,
        {name: libraries.section(name).label("version") for name in libraries.values},
        case.number("copy_rate"),
        case.number("product_rate"),
        benchmark.text("name"),
        (commit_time, commit_place) if commit_time else None,
    )


def _samples_and_unit(
    metric: "_Section", notes: "_Section", kept: str
) -> tuple[tuple[float, ...], str]:
    """Our metrics are converted to `kept`. PyTorch states the unit a level higher than we do."""
    samples = metric.samples("benchmark_values")
    stating = notes if notes.label("unit") else metric
    unit = stating.label("unit")
    if metric.label("unit").casefold() not in ("", unit.casefold()):
        raise metric.error("unit", f"{unit!r}, as in its extra_info")
    if not (kept and unit):
        return samples, unit
    try:
        scale = factor(unit, kept)
    except ValueError as error:
        raise stating.error("unit", str(error)) from error
    return tuple(x * scale for x in samples), ""


class _Section:
    """An object within a record, whose errors say where it lies."""

    def __init__(self, values: Any, place: str, path: str) -> None:
        if not isinstance(values, dict):
            found = type(values).__name__
            raise InputError(f"{place}: {path[:-1] or 'it'}: expected an object, found {found}")
        self.values, self._place, self._path = values, place, path

    def _get(self, name: str) -> Any:
        """In any letter case, or a `Unit` would be passed over in silence."""
        if name in self.values:
            return self.values[name]
        for given, value in self.values.items():
            if given.lower() == name:
                return value
        return None

    def error(self, name: str, expected: str) -> InputError:
        found = f"{self._get(name)!r:.60}"
        return InputError(f"{self._place}: {self._path}{name}: expected {expected}, found {found}")

    def section(self, name: str) -> "_Section":
        value = self._get(name)
        return _Section({} if value is None else value, self._place, f"{self._path}{name}.")

    def first(self, name: str) -> "_Section":
        items = self._get(name) or [{}]
        if not isinstance(items, list):
            raise self.error(name, "a list")
        return _Section(items[0], self._place, f"{self._path}{name}[0].")

    def text(self, name: str) -> str:
        value = self._get(name)
        if isinstance(value, (dict, list)):
            raise self.error(name, "text")
        return "" if value is None else str(value)

    def label(self, name: str) -> str:
        """Text by which records are matched, less the differences that a reader cannot see."""
        return unicodedata.normalize("NFC", " ".join(self.text(name).split()))

    def number(self, name: str) -> float | None:
        if not (text := self.text(name)):
            return None
        try:
            if 0 <= (value := float(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise self.error(name, "a finite number of 0 or more")

    def samples(self, name: str) -> tuple[float, ...]:
        """NaN is how PyTorch's benchmark writes a failure, so it is no sample."""
        values = self._get(name)
        if not isinstance(values, list) or not all(
            type(x) in (int, float) and not (x < 0 or x > 1e300) for x in values
        ):
            raise self.error(name, "a list of finite numbers of 0 or more")
        return tuple(float(x) for x in values if not math.isnan(x))
