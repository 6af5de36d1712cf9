"""Cases whose danger lies in the numbers: masks, extremes, options and their gradients."""

from heedful._tools.check.case import Case, lower_triangle, normal, ramp

MASKED, CAUSAL, QKV = "attn_mask=mask", "is_causal=True", ("q", "k", "v")
_PADDING = ramp(6, 10) + lower_triangle(6, 10) + "mask[5] = False\n"
_IS_ZERO = 'assert not out[:, :, 5].any(), "the row with no key is not zero"'
_LOWEST = normal((1, 1, 3, 8), (1, 1, 4, 8)) + (
    "mask = torch.ones(3, 4, dtype=dtype, device=device)\nmask[0] = torch.finfo(dtype).min"
)
_HUGE = normal((1, 1, 1, 64)) + (
    "q, k, v = (x.fill_(min(133120, torch.finfo(dtype).max / 2)) for x in (q, k, v))"
)
_NAN_QUERY = normal((2, 4, 16, 8)) + "q.fill_(torch.nan)"


def _key_mask(name: str, keys: list[int]) -> Case:
    mask = f"mask = torch.tensor([{keys}], device=device).bool()"
    return Case("masks", name, ramp(1, len(keys)) + mask, MASKED)


def _very_negative(length: int) -> Case:
    inputs = normal((1, 1, length, 64)) + lower_triangle(length, length)
    inputs += "q, k = q / 10, k / 10\nq[..., 0], k[..., 0] = 1, -960"
    return Case("gradients", f"very negative scores, {length} keys", inputs, MASKED, leaves=QKV)


def _values_with_a_mean(keys: int, gpus: int = 0, gpu_gib: int = 0) -> Case:
    """An error in the output's long sum, small beside the mean, is large beside dq."""
    inputs = normal((1, 1, 64, 64), (1, 1, keys, 64)) + "v += 1"
    name = f"values with a mean, {keys:,} keys"
    return Case("gradients", name, inputs, leaves=QKV, gpus=gpus, gpu_gib=gpu_gib)


CASES = [
    Case("empty rows", "a boolean mask hides every key", _PADDING, MASKED, then=_IS_ZERO),
    Case(
        "empty rows", "an additive mask hides every key",
        _PADDING + "mask = mask.to(dtype).log()", MASKED, then=_IS_ZERO,
    ),
    Case(
        "empty rows", "gradients", _PADDING, MASKED,
        leaves=QKV, then='assert not dq[:, :, 5].any(), "dq of the row with no key is not zero"',
    ),
    Case("masks", "a row of finfo.min", _LOWEST, MASKED),
    Case(
        "masks", "the first 750 of 1,500 keys are hidden",
        ramp(4, 1500, 64) + "mask = torch.arange(1500, device=device)[None] >= 750", MASKED,
    ),
    Case("masks", "a window of 4", ramp(8, 8) + lower_triangle(8, 8) + "mask.triu_(-3)", MASKED),
    _key_mask("gaps among the keys", [1, 1, 0, 0, 1, 1, 1, 1]),
    _key_mask("padding on the left", [0, 0, 0, 1, 1, 1, 1, 1]),
    Case(
        "masks", "one for each batch item",
        normal((3, 2, 20, 64)) + "mask = randn(3, 1, 1, 20) > 0", MASKED,
    ),
    Case(
        "masks", "float32 beside any dtype",
        normal((1, 2, 64, 64)) + "mask = torch.randn(1, 2, 64, 64).to(device)", MASKED,
        refusal="type",
    ),
    Case(
        "masks", "a row of float64's finfo.min",
        ramp(3, 4) + "mask = torch.zeros(3, 4, dtype=torch.float64, device=device)\n"
        "mask[0] = torch.finfo(torch.float64).min",
        MASKED, refusal="type",
    ),
    Case("causal", "2 queries on 5 keys", ramp(2, 5), CAUSAL),
    Case("causal", "5 queries on 2 keys", ramp(5, 2), CAUSAL),
    Case("causal", "1 query on 300 keys", normal((1, 2, 1, 64), (1, 2, 300, 64)), CAUSAL),
    Case("causal", "257 tokens", normal((1, 1, 257, 64)), CAUSAL),
    Case("extremes", "huge inputs", _HUGE, then='assert torch.equal(out, v), "out is not v"'),
    Case("extremes", "very negative scores", ramp(1, 64, 128) + "q.fill_(32), k.fill_(-64)"),
    Case("NaN", "in every query", _NAN_QUERY),
    Case(
        "NaN", "in every query, on 3 keys",
        normal((2, 4, 16, 8), (2, 4, 3, 8)) + "q.fill_(torch.nan)",
    ),
    Case("NaN", "in one key", normal((1, 2, 16, 64)) + "k[0, 1, 7, 3] = torch.nan"),
    Case("precision", "4,096 keys", normal((1, 1, 24, 64), (1, 1, 4096, 64))),
    Case("precision", "keys with a large constant part", normal((1, 2, 64, 64)) + "k += 30"),
    # PyTorch's TF32 switch is off unless a program turns it on.
    Case("precision", "float32 is not TF32", normal((1, 1, 128, 32)), CAUSAL, dtype="float32"),
    Case(
        "precision", "nor are its gradients", normal((1, 1, 128, 32)), CAUSAL,
        leaves=QKV, dtype="float32",
    ),
    Case("options", "scale", normal((1, 2, 40, 64)), "scale=0.4"),
    Case("options", "a scale of zero", normal((1, 2, 40, 64)), "is_causal=True, scale=0.0"),
    Case("options", "a negative scale", normal((1, 2, 40, 64)), "is_causal=True, scale=-0.1"),
    Case(
        "options", "a learnt scale",
        normal((1, 2, 40, 64)) + "scale = torch.tensor(0.2, device=device, requires_grad=True)",
        "scale=scale", leaves=("q", "k"), refusal="scale",
        then="""
        again = sdpa(q, k, v, scale=scale)
        (found,) = torch.autograd.grad(again, scale, d_out, allow_unused=True)
        assert found is not None, "the scale gets no gradient"
        terms = dq.double() * q / scale  # scaling q does the same
        assert (found - terms.sum()).abs() < 0.05 * terms.norm(), "the scale's gradient is wrong"
        """,
    ),
    Case("options", "enable_gqa", normal((2, 6, 20, 64), (2, 2, 20, 64)), "enable_gqa=True"),
    Case(
        "options", "dropout_p", normal((1, 2, 64, 64)) + "q.zero_(), v.copy_(torch.eye(64))",
        "dropout_p=0.25", compared=False,
        then="""
        kept = out[out != 0].double()  # with these inputs, out holds the weights
        assert 0.72 < len(kept) / out.numel() < 0.78, "it does not drop a quarter of the weights"
        assert (kept * 48 - 1).abs().max() < 0.02, "the kept weights are not divided by 1 - p"
        """,
    ),
    Case(
        "gradients", "not causal unless asked", normal((1, 1, 128, 64)) + "q.zero_()",
        leaves=QKV, d_out="torch.ones_like(out)",
    ),
    Case(
        "gradients", "keys that no query sees", normal((1, 2, 20, 64), (1, 2, 150, 64)), CAUSAL,
        leaves=QKV,
        call="""
        dirt = [torch.full_like(k, torch.nan) for _ in range(12)]  # for the allocator to hand out
        out = sdpa(q, k, v{options})
        del dirt
        """,
        then='assert not (dk[:, :, 20:].any() or dv[:, :, 20:].any()), "theirs are not zero"',
    ),
    Case(
        "gradients", "shared KV heads", normal((1, 4, 40, 64), (1, 2, 40, 64)), "enable_gqa=True",
        leaves=QKV,
    ),
    Case(
        "gradients", "of a broadcast bias", normal((2, 2, 24, 64)) + "mask = randn(1, 2, 24, 24)",
        MASKED, leaves=(*QKV, "mask"),
    ),
    Case(
        "gradients", "a transposed d_out", normal((1, 2, 40, 64)),
        leaves=QKV, d_out="randn(1, 2, 64, 40).mT",
    ),
    Case("gradients", "a row of finfo.min", _LOWEST, MASKED, leaves=QKV),
    Case(
        "gradients", "huge inputs", _HUGE, leaves=QKV, d_out="torch.ones_like(out)", compared=False,
        then="""
        assert torch.equal(dv, d_out), "dv is not d_out"
        assert dq.isfinite().all() and dk.isfinite().all(), "dq or dk is not finite"
        """,
    ),
    Case(
        "gradients", "NaN in every query", _NAN_QUERY, leaves=QKV, compared=False,
        then='assert all(x.isnan().all() for x in (dq, dk, dv)), "a gradient hides the NaN"',
    ),
    _values_with_a_mean(2**15),
    _values_with_a_mean(2**20, gpus=1, gpu_gib=12),
    *map(_very_negative, (64, 192, 704)),
]  # fmt: skip
