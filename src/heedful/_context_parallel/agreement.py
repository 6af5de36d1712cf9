"""The ranks check their arguments and compare them, so that all go on or all raise."""

from typing import Any

import torch
from torch import Tensor

from heedful._api.functions import _parse, _split
from heedful._context_parallel.ring import Ring
from heedful._context_parallel.schedule import Outline, Sight
from heedful._dispatch.choice import choose
from heedful._dispatch.scope import forced
from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import Options, Tensors, Variant
from heedful._spec.problem import check_call

_ERRORS = {kind.__name__: kind for kind in (TypeError, ValueError, UnsupportedError)}
_COMPARED_APART = ("q", "k", "v", "left", "right", "prefix", "shared_prefix", "documents")


def agree(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, options: Options
) -> tuple[Tensors, Variant, Outline]:
    try:
        tensors, variant = _check(ring, q, k, v, return_lse, options)
        report = {
            "shared": _shared_facts(tensors, variant),
            "length": tensors.q.shape[2],
            "documents": _describe_documents(tensors.documents),
        }
    except Exception as error:  # whatever it is, the others must not wait for this rank
        ring.gather({"error": [type(error).__name__, str(error)]})
        raise
    reports = ring.gather(report)
    _raise_unless_alike(reports)
    lengths = tuple(report["length"] for report in reports)
    return tensors, variant, Outline(lengths, variant.left, variant.right, _sights(reports))


def _check(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, options: Options
) -> tuple[Tensors, Variant]:
    tensors, settings = _split("context_parallel_attention", q, k, v, return_lse, options)
    if options.get("mask") is not None:
        raise ValueError(
            "mask: expected None, since a dense mask spans every rank's keys; "
            "use causal, window, prefix or documents, and give padding a document of its own"
        )
    tensors, variant = _parse(tensors, settings)
    problem = check_call(tensors, variant)
    for name in problem.rare_options:
        if name != "precision":
            raise UnsupportedError(f"context_parallel_attention takes no {name}")
    if problem.k_len != problem.q_len:
        raise ValueError(
            f"k: expected the same slice of the sequence as q, {problem.q_len} tokens, "
            f"found {problem.k_len}"
        )
    if problem.needs_formula or private.is_transformed():
        raise UnsupportedError(
            "context_parallel_attention supports neither torch.func nor forward-mode derivatives"
        )
    if ring.size > 1:
        ring.check_carries(problem.device)
    choose(problem, forced.backend)
    return tensors, variant


def _shared_facts(tensors: Tensors, variant: Variant) -> dict[str, Any]:
    """What must be equal on all ranks, under the names that errors give it."""
    q, k, v = tensors.qkv
    prefix = (variant.shared_prefix or 0) if tensors.prefix is None else tensors.prefix.tolist()
    return {
        "q's device type": q.device.type,
        "q's dtype": str(q.dtype),
        "q's batch size, heads and dim": [*q.shape[:2], q.shape[3]],
        "k's heads": k.shape[1],
        "v's dim": v.shape[3],
        "causal and window, as (left, right)": [variant.left, variant.right],
        "prefix": prefix if isinstance(prefix, list) else [prefix],
        "documents' batch size": None if tensors.documents is None else len(tensors.documents),
        **{
            name: x.tolist() if isinstance(x, Tensor) else x
            for name, x in (tensors._asdict() | variant._asdict()).items()
            if name not in _COMPARED_APART
        },
        "the inputs that need gradients": [
            name
            for name, x in zip(Tensors._fields, tensors, strict=True)
            if x is not None and x.requires_grad and torch.is_grad_enabled()
        ],
    }


def _raise_unless_alike(reports: list[Any]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            kind, message = report["error"]
            raise _ERRORS.get(kind, RuntimeError)(f"{message} (on rank {rank} of the group)")
    for name, first in reports[0]["shared"].items():
        for rank, report in enumerate(reports):
            if str(other := report["shared"][name]) != str(first):  # as text, NaN equals NaN
                raise ValueError(
                    f"{name}: expected the same on every rank, "
                    f"found {first} on rank 0 and {other} on rank {rank}"
                )


def _describe_documents(documents: Tensor | None) -> list[tuple[int, int, list[int]]]:
    """For each item: its first id, its last id, and the tokens at which the id changes."""
    if documents is None or documents.numel() == 0:
        return []
    return [
        (int(ids[0]), int(ids[-1]), ((ids[1:] != ids[:-1]).nonzero()[:, 0] + 1).tolist())
        for ids in documents.cpu()
    ]


def _document_starts(reports: list[Any], item: int) -> tuple[int, ...]:
    starts, position, previous_id = [], 0, None
    for report in reports:
        if described := report["documents"]:
            first_id, last_id, changes = described[item % len(described)]
            if previous_id not in (None, first_id):
                starts.append(position)
            starts += [position + change for change in changes]
            previous_id = last_id
        position += report["length"]
    return tuple(starts)


def _sights(reports: list[Any]) -> tuple[Sight, ...]:
    shared = reports[0]["shared"]
    prefixes = shared["prefix"] or [0]
    sights = tuple(
        Sight(item, max(prefixes[item % len(prefixes)], 0), _document_starts(reports, item))
        for item in range(max(len(prefixes), shared["documents' batch size"] or 1))
    )
    alike = len({sight._replace(item=None) for sight in sights}) == 1
    return (sights[0]._replace(item=None),) if alike else sights
