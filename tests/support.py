"""Inputs for the tests, and the comparison with float64."""

import contextlib
import functools
import itertools
import math
import os
import subprocess
import sys

import torch

import heedful
from heedful._spec import eight_bit_error
from heedful._spec.reference import error_and_limit, reference
from heedful._tools.check import comparing


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def inputs(backend, q_len, k_len, dim=64, v_dim=None, heads=(4, 2), batch=2, dtype=torch.float16):
    return (
        backend.randn(batch, heads[0], q_len, dim, dtype=dtype),
        backend.randn(batch, heads[1], k_len, dim, dtype=dtype),
        backend.randn(batch, heads[1], k_len, v_dim or dim, dtype=dtype),
    )


def ramp(backend, q_len, k_len, dim=8, heads=1, dtype=None):
    """Equal scores, and value j in row j: the output is the mean of the visible keys' indices."""
    q, k, v = inputs(backend, q_len, k_len, dim, None, (heads, heads), 1, dtype or backend.finest)
    return q.zero_(), k, v.copy_(torch.arange(k_len)[:, None])


def assert_close(result, truth, plain):
    assert result.shape == truth.shape
    error, limit = error_and_limit(result, truth, plain)
    assert error <= limit


def assert_lse_close(lse, truth):
    assert lse.dtype in (torch.float32, torch.float64)
    torch.testing.assert_close(lse.double(), truth, atol=2e-4, rtol=2e-5, equal_nan=True)


def check(q, k, v, **options):
    out, lse = heedful.attention(q, k, v, return_lse=True, **options)
    truth, true_lse = reference(q, k, v, **options)
    assert out.dtype == q.dtype
    assert_close(out, truth, reference(q, k, v, dtype=q.dtype, **options)[0])
    assert_lse_close(lse, true_lse)
    return out


def check_eight_bit(q, k, v, precision, ours=heedful.attention, truth=reference, **options):
    out, lse = ours(q, k, v, precision=precision, return_lse=True, **options)
    exact, exact_lse = truth(q, k, v, **options)
    plain, plain_lse = truth(*eight_bit_error.round_plainly(q, k, v, precision), **options)
    error, limit = eight_bit_error.error_and_limit(out, exact, plain, precision)
    assert out.dtype == q.dtype
    assert error <= limit
    plain_gaps = (plain_lse - exact_lse).nan_to_num(0, 0, 0).abs()
    tolerance = max([0.05, *(2 * plain_gaps).flatten().tolist()])
    torch.testing.assert_close(lse.double(), exact_lse, atol=tolerance, rtol=1e-6, equal_nan=True)
    return error


def boundaries(backend, lengths, first=0):
    return backend.tensor(list(itertools.accumulate(lengths, initial=first)), torch.int32)


def packed_reference(q, k, v, cu_q, cu_k, dtype=torch.float64, **options):
    """`reference` on one sequence at a time. Options are sized for the padded batch."""
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=dtype)
    lse = q.new_full((q.shape[1], q.shape[0]), -math.inf, dtype=dtype)
    if options.get("sinks") is not None:
        lse[:] = options["sinks"][:, None]
    count = len(cu_q) - 1
    for item in range(count):
        rows, keys = slice(*cu_q[item : item + 2].tolist()), slice(*cu_k[item : item + 2].tolist())
        parts = [x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys])]
        q_len, k_len, own = parts[0].shape[2], parts[1].shape[2], dict(options)
        for name, rank in (("prefix", 1), ("documents", 2), ("alibi", 2), ("mask", 4)):
            x = own.get(name)
            if torch.is_tensor(x) and x.dim() == rank and len(x) == count:
                own[name] = x[item : item + 1]
        if "indices" in own:
            own["indices"] = own["indices"][rows].transpose(0, 1)[None]
        if "documents" in own:
            own["documents"] = own["documents"][:, :k_len]
        if "mask" in own:
            own["mask"] = torch.atleast_2d(own["mask"])[..., : max(q_len, 1), :k_len]
        for name, place in (("score_mod", 1), ("mask_mod", 0)):
            if own.get(name) is not None:
                own[name] = functools.partial(_of_item, own[name], place, item)
        one, one_lse = reference(*parts, dtype=dtype, **own)
        out[rows], lse[:, rows] = one[0].transpose(0, 1), one_lse[0]
    return out, lse


def _of_item(function, place, item, *arguments):
    return function(*arguments[:place], arguments[place] + item, *arguments[place + 1 :])


def check_packed(q, k, v, cu_q, cu_k, **options):
    longest = (int(cu.diff().max()) for cu in (cu_q, cu_k))
    out, lse = heedful.varlen_attention(q, k, v, cu_q, cu_k, *longest, return_lse=True, **options)
    truth, true_lse = packed_reference(q, k, v, cu_q, cu_k, **options)
    assert_close(out, truth, packed_reference(q, k, v, cu_q, cu_k, q.dtype, **options)[0])
    assert_lse_close(lse, true_lse)
    return out


@contextlib.contextmanager
def deterministic(wanted=True):
    torch.use_deterministic_algorithms(wanted, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def gradients_of(function, tensors, options, cotangents, dtype=None):
    """By name, of every floating input. `function` returns (out, lse)."""
    given = dict(zip("qkv", tensors, strict=True)) | options
    leaves = {
        name: (x.detach().double() if dtype == torch.float64 else x.detach()).requires_grad_()
        for name, x in given.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    given |= leaves | ({} if dtype is None else {"dtype": dtype})
    qkv = [given.pop(name) for name in "qkv"]
    results = function(*qkv, **given)
    pairs = [(x, d.to(x.dtype)) for x, d in zip(results, cotangents, strict=True) if d is not None]
    outputs, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(q, k, v, boundaries=(), with_lse=False, only=None, **options):
    """The error rule, for every gradient of a call. With `boundaries`, it is a packed one."""
    ours, truth = functools.partial(heedful.attention, return_lse=True), reference
    if boundaries:
        longest = [int(cu.diff().max()) for cu in boundaries]

        def ours(*qkv, **o):
            return heedful.varlen_attention(*qkv, *boundaries, *longest, return_lse=True, **o)

        def truth(*qkv, **o):
            return packed_reference(*qkv, *boundaries, **o)

    return compare_gradients(ours, truth, (q, k, v), options, with_lse, only)


def compare_gradients(ours, truth, tensors, options, with_lse=False, only=None):
    q, _, v = tensors
    d_out = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    d_lse = torch.randn(q.shape[:3] if q.dim() == 4 else q.shape[1::-1], device=q.device)
    cotangents = d_out, d_lse if with_lse else None
    found = gradients_of(ours, tensors, options, cotangents)
    judged = {name: found[name] for name in only or found}
    assert_gradients_close(judged, truth, tensors, options, cotangents)
    return found


def assert_gradients_close(found, truth, tensors, options, cotangents):
    exact, plain = (
        gradients_of(truth, tensors, options, cotangents, x)
        for x in (torch.float64, tensors[0].dtype)
    )
    for name, x in found.items():
        assert x.shape == exact[name].shape, name
        error, limit = error_and_limit(x, exact[name], plain[name])
        if error > limit:
            limit += cancellation_floor(name, truth, tensors, options, cotangents)
        assert error <= limit, f"{name}: an error of {error:.2e} against a limit of {limit:.2e}"


def cancellation_floor(name, truth, tensors, options, cotangents):
    """The rounding of terms that cancel in a gradient, as docs/accuracy.md states it."""
    d_out, squaring = cotangents[0], options | {"multiply_qk": comparing.SquaredTerms.apply}
    squares = gradients_of(truth, tensors, squaring, cotangents, torch.float64)[name]
    floor = comparing.cancellation_floor(name, *tensors, d_out, squares)
    if name == "sinks" and 0 not in (d_out.numel(), tensors[2].numel()):
        q, d_out = tensors[0], d_out.double()
        out, lse = truth(*tensors, dtype=torch.float64, **options)
        products = (out * d_out).sum(-1)
        terms = (options["sinks"][:, None] - lse).exp() * (products.T if q.dim() == 3 else products)
        floor += (
            torch.finfo(tensors[0].dtype).eps * terms.movedim(-2, 0).flatten(1).norm(dim=1).max()
        )
    return float(floor)


def check_scale_gradient(attend, q, k, v, value, **options):
    """For a scale of this value in a tensor, and the other gradients beside it."""
    d_out = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    scale = torch.tensor(value, device=q.device, requires_grad=True)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves, scale=scale, **options)
    *found, d_scale = torch.autograd.grad(out, (*leaves, scale), d_out)
    truth = functools.partial(reference, scale=scale.item(), **options)
    assert_close(out, truth(q, k, v)[0], truth(q, k, v, dtype=q.dtype)[0])
    assert_gradients_close(
        dict(zip("qkv", found, strict=True)), truth, (q, k, v), {}, (d_out, None)
    )
    # It is a sum of terms that cancel, each with a rounding of its own.
    scaled = (q.double() * scale.item()).requires_grad_()
    terms = q * torch.autograd.grad(truth(scaled, k, v, scale=1)[0], scaled, d_out.double())[0]
    error, limit = abs(d_scale - terms.sum()), 8 * torch.finfo(q.dtype).eps * terms.norm()
    floor = comparing.cancellation_floor("q", q, k, v, d_out, torch.zeros(1))
    assert error <= limit + floor * q.double().norm()


def random_documents(backend, batch, length):
    return backend.tensor((torch.rand(batch, length) < 4 / (length + 4)).cumsum(1) * -7)


def blocky_mask(backend, *shape):
    """Empty, full and mixed tiles at every tile size, and a row with no key."""
    *lead, q_len, k_len = shape
    density = torch.randint(3, (*lead, q_len // 128 + 1, k_len // 128 + 1)) / 2
    density = density.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :q_len, :k_len]
    mask = torch.rand(shape) < density
    if q_len > 1:
        mask[..., q_len // 2, :] = False
    return backend.tensor(mask)


def additive(mask, dtype=torch.float32):
    """Zero in most places, so that some tiles are full."""
    bias = torch.zeros(mask.shape, device=mask.device)
    bias[..., :40].normal_()
    return bias.masked_fill(~mask, -math.inf).to(dtype)


# Each takes (backend, batch, heads, q_len, k_len).
OPTIONS = {
    "plain": lambda be, b, h, m, n: {},
    "causal": lambda be, b, h, m, n: {"causal": True},
    "window": lambda be, b, h, m, n: {"window": (70, 9)},
    "window-left": lambda be, b, h, m, n: {"window": (130, None)},
    "causal-window": lambda be, b, h, m, n: {"causal": True, "window": (33, 5)},
    "prefix": lambda be, b, h, m, n: {"causal": True, "prefix": 140},
    "prefixes-window": lambda be, b, h, m, n: {
        "causal": True,
        "window": (20, None),
        "prefix": be.tensor(torch.randint(n // 2 + 1, (b,))),
    },
    "documents": lambda be, b, h, m, n: {"documents": random_documents(be, b, n)},
    "alibi": lambda be, b, h, m, n: {"alibi": be.tensor(torch.rand(h) / 4)},
    "alibi-by-item": lambda be, b, h, m, n: {"alibi": be.tensor(torch.rand(b, h) / 4)},
    "softcap": lambda be, b, h, m, n: {"softcap": 1.5},
    "sinks": lambda be, b, h, m, n: {"sinks": 3 * be.randn(h)},
    "scale": lambda be, b, h, m, n: {"scale": 0.4},
    "negative-scale": lambda be, b, h, m, n: {"scale": -0.1},
    "mask": lambda be, b, h, m, n: {"mask": blocky_mask(be, b, h, m, n)},
    "shared-mask": lambda be, b, h, m, n: {"mask": blocky_mask(be, m, n)},
    "key-mask": lambda be, b, h, m, n: {"mask": blocky_mask(be, b, 1, 1, n)},
    "bias": lambda be, b, h, m, n: {"mask": additive(blocky_mask(be, 1, h, m, n))},
}
EVERYTHING = ("prefixes-window", "documents", "alibi-by-item", "softcap", "sinks", "scale", "bias")
LAYOUTS = {
    "tokens-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "batch-last": lambda x: x.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3),
    "dims-first": lambda x: x.mT.contiguous().mT,
    "every-other-dim": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "every-other-token": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "odd-offset": lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
    "expanded-batch": lambda x: x[:1].expand_as(x),
    "expanded-heads": lambda x: x[:, :1].expand_as(x),
    "expanded-tokens": lambda x: x[:, :, :1].expand_as(x),
}
MASK_LAYOUTS = {
    "scalar": lambda m: m[0, 0, 0, 0],
    "keys": lambda m: m[0, 0, 0],
    "rows": lambda m: m[:, :, :, :1],
    "heads": lambda m: m[0],
    "transposed": lambda m: m.mT.contiguous().mT,
    "expanded": lambda m: m[:1, :1].expand_as(m),
}


def make_options(names, backend, batch, heads, q_len, k_len):
    options = {}
    for name in names:
        options |= OPTIONS[name](backend, batch, heads, q_len, k_len)
    return options


def filled_cache(backend, lengths, capacity, dim=64, heads=2, dtype=torch.float16, **form):
    """Random tokens, with NaN in every slot and scale past the lengths."""
    cache = backend.cache(len(lengths), heads, capacity, dim, dtype=dtype, **form)
    if cache.device.type == "vulkan":
        sizes = (dim, form.get("value_dim", dim))
        shapes = ((len(lengths), heads, capacity, size) for size in sizes)
        cache.append(*(torch.full(shape, math.nan, dtype=dtype) for shape in shapes))
        cache.reset()
    held = cache._calls.contents
    for x in filter(torch.is_tensor, (*held.by_token(), held.store.centres)):
        x.fill_(math.nan if x.is_floating_point() else -1)
    k = backend.randn(len(lengths), heads, max(lengths), dim, dtype=dtype)
    v = backend.randn(*k.shape[:3], form.get("value_dim", dim), dtype=dtype)
    cache.append(k, None if form.get("latent") else v, lengths)
    return cache


def ragged_reference(q, k, v, lengths, counts=None, dtype=torch.float64, **options):
    """`reference` on the first `lengths` keys and `counts` queries of each row."""
    counts = [q.shape[2]] * len(q) if counts is None else counts
    bounds = [torch.tensor([0, *itertools.accumulate(map(int, x))]) for x in (counts, lengths)]
    real, live = (
        torch.arange(x.shape[2], device=q.device) < sizes.diff().to(q.device)[:, None]
        for x, sizes in zip((q, k), bounds, strict=True)
    )
    tokens = q.transpose(1, 2)[real], k.transpose(1, 2)[live], v.transpose(1, 2)[live]
    packed, packed_lse = packed_reference(*tokens, *bounds, dtype, **options)
    out = packed.new_zeros(*q.shape[:3], v.shape[3])
    lse = packed_lse.new_full(q.shape[:3], -math.inf)
    if options.get("sinks") is not None:
        lse[:] = options["sinks"][:, None]
    out.transpose(1, 2)[real], lse.transpose(1, 2)[real] = packed, packed_lse.T
    return out, lse


def assert_ragged_close(out, q, k, v, lengths, counts=None, lse=None, **options):
    truth, true_lse = ragged_reference(q, k, v, lengths, counts, **options)
    assert out.dtype == q.dtype
    assert_close(out, truth, ragged_reference(q, k, v, lengths, counts, q.dtype, **options)[0])
    if lse is not None:
        assert_lse_close(lse, true_lse)


def check_cached(q, cache, counts=None, **options):
    """Judge a call by the cache's own dequantized values."""
    out, lse = heedful.cached_attention(q, cache, counts=counts, return_lse=True, **options)
    options = {"causal": True} | options
    assert_ragged_close(out, q, *cache.dequantize(), cache.lengths.tolist(), counts, lse, **options)
    return out


def padded(tokens, counts):
    parts = tokens[: sum(counts)].split(counts)
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True).transpose(1, 2)


def assert_step_close(out, lse, q, cache, counts, rows, **options):
    options = {"causal": True} | options
    k, v = (x[rows] for x in cache.dequantize())
    truth = padded(q, counts), k, v, cache.lengths[rows].tolist(), counts
    assert_ragged_close(padded(out, counts), *truth, **options)
    real = (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).to(q.device)
    true_lse = ragged_reference(*truth, **options)[1].transpose(1, 2)[real]
    torch.testing.assert_close(lse.T[: sum(counts)].double(), true_lse, atol=2e-3, rtol=1e-4)
