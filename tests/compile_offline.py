"""Compile the kernels that real calls would launch, for GPUs that are not here.

test_compilation.py runs this in a process of its own, once for each Triton release. It prints one
JSON record for each compiled kernel.
"""

import functools
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import heedful
from heedful._backends.common import segments
from heedful._backends.triton import two_launches
from heedful._ops import value_checks
from heedful._runtime import gpu, launcher
from heedful._tools.search.compiling import AbsentDriver, dump_cubin, resources_of
from heedful.compat.fbgemm import gqa_attn_splitk
from heedful.compat.flash_attn import flash_attn_with_kvcache

# One card of each kind: T4, A100, RTX 3090 and 4090, H100, B200, RTX 5090, MI210, MI300X, MI355X
# and RX 7900 XTX.
GPUS = {
    "sm75": gpu.Gpu("nvidia", (7, 5), 40, 65536, 4 << 20),
    "sm80": gpu.Gpu("nvidia", (8, 0), 108, 166912, 40 << 20),
    "sm86": gpu.Gpu("nvidia", (8, 6), 82, 101376, 6 << 20),
    "sm89": gpu.Gpu("nvidia", (8, 9), 128, 101376, 72 << 20),
    "sm90": gpu.Gpu("nvidia", (9, 0), 132, 232448, 50 << 20),
    "sm100": gpu.Gpu("nvidia", (10, 0), 148, 232448, 126 << 20),
    "sm120": gpu.Gpu("nvidia", (12, 0), 170, 101376, 96 << 20),
    "gfx90a": gpu.Gpu("amd", (9, 0), 104, 65536, 8 << 20),
    "gfx942": gpu.Gpu("amd", (9, 4), 304, 65536, 4 << 20),
    "gfx950": gpu.Gpu("amd", (9, 5), 256, 163840, 4 << 20),
    "gfx1100": gpu.Gpu("amd", (11, 0), 48, 65536, 6 << 20),
}

PRODUCTS = r"[HIQ]G?MMA|v_mfma|v_wmma"
SCALAR_PRODUCTS = r"tt\.dot .* -> tensor<\w+, #blocked"
# A float32 matrix leaving the tensor cores' layout for one of another kind.
MOVED_SCORES = r"convert_layout .*x\d\d+xf32, #mma\d*> -> tensor<\w+, #(?!mma)"


def pretend(name):
    """Plan and compile for that GPU, with tensors on the CPU."""
    amd = name.startswith("gfx")
    target = GPUTarget("hip" if amd else "cuda", name if amd else int(name[2:]), GPUS[name].wave)
    gpu.describe = lambda device: GPUS[name]
    value_checks.is_readable = lambda x: False  # no kernel runs, so none has written its results
    triton.runtime.driver.set_active(AbsentDriver(target))
    heedful._dispatch.plans.forget_plans()


def machine_code(binary):
    return binary.asm["amdgcn"] if "amdgcn" in binary.asm else dump_cubin(binary, "-sass")


def count_idle_barriers(ttgir):
    """Triton gives their memory to another buffer, over which the GPU later writes their state."""

    def users(value):
        return re.findall(rf"^ *(%\S+ = )?(\w+\.\w+).*{value}\b(?! =)", ttgir, re.MULTILINE)

    def ends(value):
        for result, operation in users(value):
            yield from ends(result[:-3]) if operation == "ttg.memdesc_index" else [operation]

    buffers = re.findall(r"(%\w+) = ttg.local_alloc.*xi64,", ttgir)
    return sum(set(ends(x)) == {"ttng.init_barrier"} for x in buffers)


def every_option(q_len, k_len):
    return {
        "mask": torch.zeros(q_len, k_len),
        "causal": True,
        "window": (9, 0),
        "prefix": torch.tensor([1, 2]),
        "documents": torch.zeros(2, k_len, dtype=torch.long),
        "alibi": torch.ones(8),
        "softcap": 5.0,
        "sinks": torch.ones(8),
        "return_lse": True,
    }


def functions(length, learns=False):
    """Their numbers and tensors follow the length, which must compile nothing."""
    table, ids = torch.zeros(8, 2 * length, requires_grad=learns), torch.zeros(length).long()
    return {
        "score_mod": lambda score, b, h, q, kv: torch.tanh(score / length) + table[h, q - kv],
        "mask_mod": lambda b, h, q, kv: ((q - kv).abs() < length // 4) & (ids[q] == ids[kv]),
    }


def call_cache(dtype, dim, v_dim, form, length):
    form = dict(form)
    tokens, options = form.pop("tokens", 1), form.pop("options", False)
    with_functions = form.pop("functions", False)
    q = torch.zeros(2, 8, tokens, dim, dtype=getattr(torch, dtype))
    cache = heedful.KVCache(2, 2, length + tokens, dim, dtype=q.dtype, value_dim=v_dim, **form)
    given = every_option(tokens, cache.capacity) | {"counts": [1, 1]} if options else {}
    given |= functions(length) if with_functions else {}
    heedful.cached_attention(q, cache, q[:, :2], q.new_zeros(2, 2, tokens, v_dim), **given)


def call_step(dtype, dim, v_dim, kind, length):
    """A packed step. Its kinds are joined by dashes."""
    kinds, zeros = kind.split("-"), functools.partial(torch.zeros, dtype=getattr(torch, dtype))
    latent, tokens = "latent" in kinds, 40
    q, kv_heads = zeros(length + tokens, 16, dim), 1 if latent else 2
    form = {"quant": "int8" if "int8" in kinds else None, "page_size": 16, "latent": latent}
    cache = heedful.KVCache(2, kv_heads, 64, dim, dtype=q.dtype, value_dim=v_dim, **form)
    if "pool" in kinds:
        pools = zeros(2, 8, 16, kv_heads, dim).to(torch.float8_e4m3fn).transpose(2, 3)
        books = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 4, dtype=torch.int32)
        cache = heedful.KVCache.wrap(*pools, *books, k_scale=1, v_scale=1, dtype=q.dtype)
    options = {"invariant": "invariant" in kinds}
    if "pool" in kinds:  # or the longer steps would read a dense copy, and not the pool
        options["window"] = (30, 0)
    if "tree" in kinds:
        options["tree"] = torch.ones(2, tokens, tokens, dtype=torch.bool)
    if "indices" in kinds:
        options["indices"] = torch.full((len(q), 1, 64), -1, dtype=torch.int32)
    if "functions" in kinds:
        options["score_mod"] = functions(length)["score_mod"]
    new = q[:, :kv_heads], None if latent else zeros(len(q), kv_heads, v_dim)
    heedful.varlen_cached_attention(q, cache, [0, 1, tokens], tokens, *new, **options)


def call_top_k(dtype, dim, v_dim, length):
    q, k = (torch.zeros(1, n, length + 40, dim, dtype=getattr(torch, dtype)) for n in (64, 1))
    q, k = (x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in (q, k))
    indices = torch.zeros(1, 1, q.shape[2], 64, dtype=torch.int32)
    heedful.attention(q, k, k[..., :v_dim], indices=indices, causal=True).sum().backward()


def call_blocks(dtype, dim, length):
    q, k = (torch.zeros(1, n, length + 64, dim, dtype=getattr(torch, dtype)) for n in (32, 2))
    indices = torch.zeros(1, 2, q.shape[2], 4, dtype=torch.int32)
    q, k = q.requires_grad_(), k.requires_grad_()
    heedful.attention(q, k, k, indices=indices, index_block=64, causal=True).sum().backward()


def call_fbgemm(dtype, dim, length):
    q = torch.zeros(2, 1, 8, dim, dtype=getattr(torch, dtype))
    rows = torch.zeros(2, length + 1, 1, 16 + dim // 2, dtype=torch.uint8)
    gqa_attn_splitk(q, rows, rows, torch.zeros(2, dtype=torch.int32), 0.1, 4, 4)


def call_rotary(dtype, dim, length):
    x = torch.zeros(2, 1, 2, dim, dtype=getattr(torch, dtype))
    cache, table = x.new_zeros(2, length + 1, 2, dim), x.new_zeros(length + 1, dim // 4)
    flash_attn_with_kvcache(x, cache, cache.clone(), x, x, table, table, 0)


def call_short(dtype, dim):
    """At one length, since only an exported program takes this way."""
    x = torch.zeros(1, 2, 700, dim, dtype=getattr(torch, dtype))
    heedful.attention(x[:, :, :1], x, x)


def call(dtype, dim, v_dim, kind, length):
    if isinstance(kind, dict):
        return call_cache(dtype, dim, v_dim, kind, length)
    if kind.startswith("step"):
        return call_step(dtype, dim, v_dim, kind, length)
    if kind == "top-k":
        return call_top_k(dtype, dim, v_dim, length)
    if kind == "blocks":
        return call_blocks(dtype, dim, length)
    if kind == "fbgemm":
        return call_fbgemm(dtype, dim, length)
    if kind == "two-launches":
        with mock.patch.object(two_launches, "is_traced", return_value=True):
            return call_short(dtype, dim)
    if kind == "rotary":
        return call_rotary(dtype, dim, length)
    if kind == "segments":  # at one length, since the first long row compiles
        with mock.patch.dict(segments.LONGEST_CHAIN, {getattr(torch, dtype): 256}):
            return call(dtype, dim, v_dim, "causal-training", 512)
    kind, _, precision = kind.partition("+")
    kind, _, training = kind.partition("-")
    rounding = {"precision": precision} if precision else {}
    q, v = (torch.zeros(2, 4, length, x, dtype=getattr(torch, dtype)) for x in (dim, v_dim))
    for x in (q, v):
        x.requires_grad_(bool(training))
    if kind == "causal":
        out = heedful.attention(q, q, v, causal=True, **rounding)
    elif kind == "functions":
        out = heedful.attention(q, q, v, **functions(length, bool(training)))
    elif kind == "mask":
        mask = torch.ones(length, length, dtype=torch.bool)
        out = heedful.attention(q, q, v, mask=mask, **rounding)
    else:
        q, v = q.flatten(0, 1).transpose(0, 1), v.flatten(0, 1).transpose(0, 1)
        cu, options = torch.tensor([0, 0, length]), every_option(length, length) | rounding
        if training:
            options["dropout"] = 0.1
            options["alibi"].requires_grad_()
        out = heedful.varlen_attention(q, q[:, :2], v[:, :2], cu, cu, length, length, **options)[0]
    if training:
        out.sum().backward()


def compile_case(target, backend, *case):
    binaries, backward_only = {}, str(case[-1]).endswith("-backward")
    pretend(target)
    # A call also compiles what it prepares for later ones.
    listing = mock.patch.object(launcher.Launch, "prepare", launcher.Launch._first_call)
    for length in (512, 1, 77, 1500):
        with heedful.use_backend(backend), launcher.watching(run=False) as launches, listing:
            call(*case, length)
        for launch, tensors in launches:
            if not (backward_only and launch.kernel.name.endswith("forward")):
                binary = launch.compile(tensors)  # raises unless the heuristic's own choice fits
                binaries.setdefault(binary.hash, (length, binary))
    for length, binary in binaries.values():
        code = machine_code(binary)
        yield {
            "kernel": binary.name,
            "needed_by_first_call": length == 512,
            "shared_limit": GPUS[target].shared_bytes,
            "products": len(re.findall(PRODUCTS, code)),
            "product_kinds": sorted(set(re.findall(PRODUCTS, code))),
            "scalar_products": len(re.findall(SCALAR_PRODUCTS, binary.asm["ttgir"])),
            "moved_scores": len(re.findall(MOVED_SCORES, binary.asm["ttgir"])),
            "idle_barriers": count_idle_barriers(binary.asm["ttgir"]),
            "waits": code.count("WARPGROUP.DEPBAR"),
            **resources_of(binary)._asdict(),
        }


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps([triton.__version__, [list(compile_case(*case)) for case in cases]]))
