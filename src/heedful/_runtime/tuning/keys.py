"""What a tuned config is filed under."""

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from heedful._spec.masks import compact_mask
from heedful._spec.problem import Problem

_BACKENDS = Path(__file__).parents[2] / "_backends"
# Every other field of a call is an option, which a key lists by name if it is given.
_UNLISTED = (
    "q", "k", "v", "mask", "cu_seqlens_q", "cu_seqlens_k", "left", "right", "top_left", "scale",
    "shared_prefix", "return_lse", "max_seqlen_q", "max_seqlen_k", "follows_tf32", "index_block",
    "invariant", "tables", "lookups", "mod_integers", "mod_floats",
)  # fmt: skip
_LISTED_LAST = {"sinks": 1, "dropout": 2}  # the order in users' caches


class Key(NamedTuple):
    kernel: str
    device: str
    compiler: str
    source: str  # a digest
    call: str


def bucket(size: int) -> int:
    """The power of two at or above it."""
    return 1 << (size - 1).bit_length() if size > 1 else size


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def source_digest(module: str) -> str:
    """Of a module in `_backends`, such as "triton.kernels.forward", and of all that it imports."""
    text = _BACKENDS.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    imported = re.findall(r"^from heedful\._backends\.([\w.]+) import", text, re.MULTILINE)
    return digest("".join([text, *map(source_digest, imported)]))


def describe_rows(problem: Problem) -> list[str]:
    """What a kernel that only passes over the queries depends on."""
    dims = dict.fromkeys((problem.dim, problem.v_dim))
    facts = [
        str(problem.dtype).removeprefix("torch."),
        f"batch {bucket(problem.batch)}",
        f"heads {problem.heads}/{problem.kv_heads}",
        f"dim {'/'.join(map(str, dims))}",
        f"tokens {bucket(problem.q_len)}",
    ]
    if problem.packed:
        facts.append(f"packed {bucket(problem.tensors.q.shape[0])}")
    if problem.reading.k_format or problem.reading.v_format:
        facts.append("/".join(name or "plain" for name, _ in problem.reading.sides))
    if problem.store.page_table is not None:
        facts.append(f"pages of {problem.tensors.k.shape[2]}")
    return facts


def describe_attention(problem: Problem, with_length: bool = True) -> list[str]:
    variant, tensors = problem.variant, problem.tensors
    facts = describe_rows(problem) + [f"keys {bucket(problem.k_len)}"] * with_length
    if variant.right is not None:
        facts.append(f"right {bucket(variant.right)}" if variant.right else "causal")
    if variant.left is not None:
        facts.append(f"left {bucket(variant.left)}")
    if tensors.mask is not None:
        facts.append(describe_mask(problem))
    fields = tensors._asdict() | variant._asdict() | {"dropout": variant.dropout or None}
    if variant.shared_prefix is not None:
        fields["prefix"] = variant.shared_prefix
    options = [name for name, x in fields.items() if x is not None and name not in _UNLISTED]
    return facts + sorted(options, key=lambda name: _LISTED_LAST.get(name, 0))


def describe_mask(problem: Problem) -> str:
    assert problem.tensors.mask is not None
    mask = compact_mask(problem.tensors.mask)
    shape = "x".join(str(bucket(size)) for size in mask.shape)
    return f"{str(mask.dtype).removeprefix('torch.')} mask {shape}"
