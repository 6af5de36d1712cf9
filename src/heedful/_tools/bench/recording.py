"""From a run's outcomes to records, by way of a journal from which it can resume."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

import heedful
from heedful._tools.bench import timing, vulkan
from heedful._tools.bench.run import Job, Outcome, Result
from heedful._tools.results import commits
from heedful._tools.results.files import InputError, naming, read_bytes, write_atomically
from heedful._tools.results.programs import output_of
from heedful._tools.results.records import MOST_BYTES, Key, Measurement, Setting

LIBRARIES = (
    "torch",
    "triton",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "flash-mla",
    "vllm",
    "flashinfer-python",
)
JOURNAL_FORMAT = 1


def describe_setting(
    device: torch.device, dtype: torch.dtype, rates: bool, backend: str | None = None
) -> Setting:
    """The commit is that of the current folder, since `module:function` is found there."""
    versions = {"heedful": heedful.__version__, "python": platform.python_version()}
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    name = f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        versions |= {
            "driver": driver.partition("\n")[0],
            "cudnn": str(torch.backends.cudnn.version()),
        }
        versions |= {"runtime": str(torch.version.hip or torch.version.cuda)}
    if backend == "vulkan":
        adapter = vulkan.current_device().adapter
        name = f"{adapter.name} (Vulkan)"
        versions |= {"driver": adapter.driver, "wgpu": importlib.metadata.version("wgpu")}
    setting = Setting(
        name,
        output_of("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"),
        output_of("git", "branch", "--show-current"),
        int(time.time()),
        versions,
        commit_rank=commits.rank_of_head(),
    )
    if not rates:
        return setting
    if backend == "vulkan":
        return replace(setting, copy_rate=vulkan.copy_rate())
    copied, multiplied = timing.copy_rate(device), timing.product_rate(device, dtype)
    torch.cuda.empty_cache()  # the cases run in another process
    return replace(setting, copy_rate=copied, product_rate=multiplied)


def key_of(job: Job, provider: str) -> Key:
    case = job.case
    shape = (case.batch, case.heads, case.q_len, case.kv_heads, case.length, case.dim)
    return Key(provider, case.variant, str(shape), job.dtype, job.latency)


def measurements(job: Job, outcome: Outcome, setting: Setting) -> list[Measurement]:
    found = []
    for provider, result in outcome.items():
        key, samples = key_of(job, provider), dict(result.samples)
        latencies = tuple(samples.pop(job.latency, ()))
        rest = result.status, result.reason, result.flops, result.bytes
        found.append(Measurement(key, setting, latencies, *rest))
        for metric, values in samples.items():
            named = key._replace(metric=f"{job.passes} " * job.case.backward + metric)
            found.append(Measurement(named, setting, tuple(values)))
    return found


class Journal:
    """A line that describes the run, then one for each finished job.

    `code` is the fingerprint of what is measured. A job that ran on other code is not found.
    """

    def __init__(self, path: Path, setting: Setting, code: str) -> None:
        self.path, self._code = path, code
        self._outcomes: dict[str, Outcome] = {}
        commit = setting.commit.removesuffix("-dirty")
        header = json.dumps([JOURNAL_FORMAT, setting.device, commit, setting.versions])
        # What follows the last newline was being written when the run stopped.
        lines = read_bytes(self.path, MOST_BYTES).split(b"\n")[:-1] if self.path.exists() else []
        if lines and lines[0] != header.encode():
            raise InputError(
                f"{self.path}: is from another commit, device or library version; "
                "delete it to start again"
            )
        try:
            for name, outcome in map(json.loads, lines[1:]):
                self._outcomes[name] = {x: Result(**fields) for x, fields in outcome.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{self.path}: is damaged; delete it to start again") from error
        write_atomically(self.path, "\n".join([header, *map(bytes.decode, lines[1:]), ""]))

    @property
    def is_empty(self) -> bool:
        return not self._outcomes

    def find(self, job: Job) -> Outcome | None:
        return self._outcomes.get(self._name(job))

    def add(self, job: Job, outcome: Outcome) -> None:
        line = json.dumps([self._name(job), {name: asdict(x) for name, x in outcome.items()}])
        with naming(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            print(line, file=file, flush=True)
            os.fsync(file.fileno())

    def _name(self, job: Job) -> str:
        return hashlib.sha256(repr([job, self._code]).encode()).hexdigest()
