"""Hold a case's results to the error rule, and write the same comparison in plain PyTorch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._spec.reference import error_and_limit, reference
from heedful._tools.check.case import Case
from heedful._tools.check.targets import pytorch_context


class Excess(NamedTuple):
    reason: str
    code: str


def find_excess(case: Case, names: dict[str, Any]) -> Excess | None:
    """The first result that breaks the rule. `names` are those that the case's code has left."""
    truth, plain = (_formula(case, names, x) for x in (torch.float64, names["q"].dtype))
    for name in truth:
        found, exact, rounded = (x[name].detach() for x in (names, truth, plain))
        error, limit = error_and_limit(found, exact, rounded)
        if name != "out" and error > limit:
            squares = _formula(case, names, torch.float64, SquaredTerms.apply)[name]
            q, k, v, d_out = (names[x] for x in ("q", "k", "v", "d_out"))
            limit += cancellation_floor(name[1:], q, k, v, d_out, squares)
        if error > limit:
            reason = f"{name} is off by {error:.1e}, against a limit of {limit:.1e}"
            if math.isinf(error):
                lost = exact.isnan().any() and found[~exact.isnan()].isfinite().all()
                reason = f"{name} hides a NaN" if lost else f"{name} is not finite"
            return Excess(reason, _comparison(case, names, name, limit))
    return None


class SquaredTerms(torch.autograd.Function):
    """A matrix product whose gradients are the sums of the squares of their usual terms."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        a, b, gradient = (x.square() for x in (*ctx.saved_tensors, gradient))
        return gradient @ b.mT, a.mT @ gradient


def cancellation_floor(
    name: str, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, squares: Tensor
) -> float:
    """The rounding of the terms that cancel in the gradient of the input `name`.

    `squares` is that gradient with `SquaredTerms` as the product of q and k.
    """
    if name == "v" or 0 in (d_out.numel(), v.numel()):
        return 0.0
    sizes = [x.detach().double().norm(dim=-1).max() for x in (d_out, v)]
    if name in ("q", "k"):
        sizes.append((k if name == "q" else q).detach().abs().max())
    eps = torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
    floor = eps * math.prod(x.item() for x in sizes)
    if name not in ("q", "k"):
        return floor
    return max(floor, torch.finfo(q.dtype).eps * squares.nan_to_num(0, 0, 0).max().sqrt().item())


def _formula(
    case: Case, names: Mapping[str, Any], dtype: torch.dtype, multiply_qk: Any = None
) -> dict[str, Tensor]:
    leaves = {x: names[x].detach().to(dtype).requires_grad_() for x in case.leaves}
    given = {**names, **leaves}
    options = eval(f"dict({case.options})", given)
    out, _ = reference(
        given["q"], given["k"], given["v"], dtype=dtype, top_left=True, scale=options.get("scale"),
        mask=options.get("attn_mask"), causal=options.get("is_causal", False),
        multiply_qk=multiply_qk,
    )  # fmt: skip
    found = torch.autograd.grad(out, [*leaves.values()], names["d_out"].to(dtype)) if leaves else ()
    return {"out": out} | {f"d{x}": gradient for x, gradient in zip(leaves, found, strict=True)}


def _comparison(case: Case, names: Mapping[str, Any], name: str, limit: float) -> str:
    additive = "mask" in names and names["mask"].is_floating_point()
    inputs = "q, k, v, mask" if additive else "q, k, v"
    lines = [
        f"{inputs} = (x.double() for x in ({inputs}))",
        f"with {pytorch_context('math')}:",
        f"    truth = torch.nn.functional.scaled_dot_product_attention(q, k, v{case.keywords})",
    ]
    if name != "out":
        lines.append(f"(truth,) = torch.autograd.grad(truth, {name[1:]}, d_out.double())")
    pair = f"{name}.double(), truth"
    lines.append(f"torch.testing.assert_close({pair}, atol={limit:.4g}, rtol=0, equal_nan=True)")
    return "\n".join(lines)
