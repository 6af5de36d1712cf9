"""Each config that a search may try is right, and the lookup takes them in its order."""

import json
import os
import random
import warnings

import pytest
import torch
from compat_cases import check_rotation
from conftest import BACKENDS, HAS_GPU, require_module
from support import EVERYTHING, check, check_cached, check_gradients, inputs, make_options

import heedful
from heedful._backends.triton import hints
from heedful._backends.vulkan import configs as vulkan_configs
from heedful._dispatch.plans import forget_plans
from heedful._runtime.choosing import KERNELS
from heedful._runtime.gpu import Gpu
from heedful._runtime.launcher import DoesNotFitError, Launch, watching
from heedful._runtime.tuning import lookup, store
from heedful.tuning import use_config


def forward(backend):
    options = make_options(EVERYTHING, backend, 1, 2, 70, 150)
    check(*inputs(backend, 70, 150, 32, heads=(2, 1), batch=1), **options)
    if backend.device == "cuda":
        check(*inputs(backend, 700, 900), causal=True)
        check(*inputs(backend, 700, 900, 128), causal=True)


def summary(backend):
    mask = backend.tensor(torch.rand(40, 1) < torch.linspace(-1, 2, 330))
    check(*inputs(backend, 40, 330, 16, heads=(1, 1), batch=1), mask=mask)


def backward(backend):
    sizes = (40, 70, 40) if backend.interpreted else (300, 500, 128)
    check_gradients(*inputs(backend, *sizes, heads=(2, 1), batch=1), causal=True)


def of_bias(backend):
    tensors = inputs(backend, 40, 70, 16, heads=(1, 1), batch=1)
    check_gradients(*tensors, mask=backend.randn(40, 70))


def decode(backend):
    for quant, page_size in ((None, 16), ("int4", None))[: 1 + (backend.device == "cuda")]:
        k, v = backend.randn(2, 2, 1, 300, 64)
        form = {"quant": quant, "page_size": page_size}
        cache = heedful.KVCache(2, 1, 300, 64, dtype=k.dtype, device=k.device, **form)
        cache.append(k, v, [300, 19])
        check_cached(backend.randn(2, 3, 3, 64), cache)


def append(backend):
    k, v = backend.randn(2, 2, 2, 5, 24)
    cache = heedful.KVCache(2, 2, 5, 24, dtype=k.dtype, device=k.device, quant=("int8", None))
    cache.append(k, v)
    assert cache.lengths.tolist() == [5, 5]
    torch.testing.assert_close(cache.dequantize()[0], k, atol=k.abs().max().item() / 250, rtol=2e-3)
    assert torch.equal(cache.dequantize()[1], v)


CHECKS = {
    **dict.fromkeys(("hopper_forward", "portable_forward", "vulkan_prefill"), forward),
    **dict.fromkeys(("hopper_backward", "portable_backward"), backward),
    **dict.fromkeys(("hopper_decode", "portable_decode", "vulkan_decode"), decode),
    **dict.fromkeys(("prepare_rows", "finish_rows", "add_span_rows"), backward),
    "bias_gradient": of_bias,
    "summarise_mask": summary,
    "write_rows": append,
    "rotate_rows": check_rotation,
}


SHARES = 3 if HAS_GPU else 1  # each candidate takes seconds to compile there


def choices_of(kernel, backend):
    forget_plans()
    with lookup.trying({}) as choices:
        CHECKS[kernel](backend)
    return {key: x for key, x in choices.items() if key.kernel == kernel}


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("hopper" if x.startswith(("hopper", "finish")) else "triton", x) for x in KERNELS]
    + [("vulkan", x) for x in vulkan_configs.KERNELS],
    indirect=["backend"],
)
@pytest.mark.parametrize("share", range(SHARES))
def test_every_candidate_is_right(backend, cache_folder, kernel, share):
    tried = set()
    for key, (space, default) in choices_of(kernel, backend).items():
        around = space.neighbours(space.knobs_of(default))
        draw = random.Random(0).choice
        anywhere = [{name: draw(x) for name, x in space.values.items()} for _ in range(40)]
        far = space.worth_trying(anywhere)[:2]
        for knobs in space.worth_trying([*space.first_candidates(), *around, *far])[share::SHARES]:
            ignored = ("warps", "stages") if backend.interpreted else ()
            identity = (key, *(x for name, x in knobs.items() if name not in ignored))
            if identity not in tried:
                tried.add(identity)
                forget_plans()
                with lookup.trying({key: knobs}):
                    try:
                        CHECKS[kernel](backend)
                    except DoesNotFitError:
                        tried.remove(identity)
    assert len(tried) >= 3 // SHARES


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_a_merge_keeps_to_its_own_tile_of_rows(backend, cache_folder):
    cache = backend.cache(2, 8, 6000, 64, dtype=torch.float16)
    cache.append(*backend.randn(2, 2, 8, 6000, 64))
    with use_config("hopper_decode", block_m=8, merge_rows=16):
        check_cached(backend.randn(2, 64, 2, 64), cache)


HINTED = {
    (kind, *tile[:2])
    for family in vars(hints).values()
    if isinstance(family, dict) and "forward" in family
    for kind, tiles in family.items()
    for tile in tiles
}


@pytest.mark.parametrize(("kind", "rows", "keys"), sorted(x for x in HINTED if x[1] < 32))
def test_other_gpus_smallest_tiles_are_right(portable, monkeypatch, kind, rows, keys):
    monkeypatch.setattr(Gpu, "has_matrix_units", False)  # which slices the head dim
    name = {"few": "decode", "many": "decode"}.get(kind, kind)
    tensors = inputs(portable, {"few": 3, "many": 11}.get(kind, 21), 35, 72, heads=(2, 1), batch=1)
    options = make_options(("causal", "bias"), portable, 1, 2, tensors[0].shape[2], 35)
    with use_config(f"portable_{name}", block_m=rows, block_n=keys):
        (check_gradients if kind == "backward" else check)(*tensors, **options)


@pytest.fixture
def portable(cache_folder):
    require_module("triton")
    with heedful.use_backend("triton"):
        yield BACKENDS["triton"]


def tile(backend, length=40, **options):
    """The forward kernel's tile, in a call that is checked."""
    forget_plans()
    with watching(run=True) as launches:
        check(*inputs(backend, length, length, 16, heads=(1, 1), batch=1), **options)
    constants = dict(zip(launches[-1][0]._names, launches[-1][0]._values, strict=True))
    return constants["BLOCK_M"], constants["BLOCK_N"]


def entry(backend, config, **changes):
    with lookup.trying({}) as choices:
        tile(backend)
    (key,) = choices
    times = {"default_us": 2, "tuned_us": 1.0, "finished": True}
    return key._asdict() | {"config": config} | times | changes


def write(path, *entries, encoding="utf-8", **changes):
    content = {"format": "heedful tuning", "version": 1, "entries": entries} | changes
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    store.user_entries.cache_clear()


def test_order_of_lookup(portable, cache_folder):
    usual = tile(portable)
    write(cache_folder / "tuning.json", entry(portable, None))
    assert tile(portable) == usual
    write(cache_folder / "tuning.json", entry(portable, {"block_m": 16, "block_n": 32}))
    assert tile(portable) == (16, 32) != usual
    with use_config("portable_forward", block_m=32, block_n=32):
        assert tile(portable) == (32, 32)
    assert tile(portable) == (16, 32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_serves_its_bucket_and_its_options(portable, cache_folder, encoding):
    usual, tuned = tile(portable), entry(portable, {"block_m": 32, "block_n": 32})
    write(cache_folder / "tuning.json", tuned, encoding=encoding)
    assert tile(portable, 33) == tile(portable, 64) == (32, 32)
    assert tile(portable, 32) == tile(portable, 65) == tile(portable, causal=True) == usual


@pytest.mark.parametrize("field", ["device", "compiler", "source"])
def test_an_entry_from_elsewhere_is_not_used(portable, cache_folder, field):
    usual = tile(portable)
    write(cache_folder / "tuning.json", entry(portable, {"block_m": 16}, **{field: "other"}))
    assert tile(portable) == usual


def test_invariant_calls_are_never_tuned(portable):
    cache = heedful.KVCache(1, 1, 20, 16, dtype=torch.float16, device=portable.device)
    with lookup.trying({}) as choices:
        forget_plans()
        heedful.cached_attention(portable.randn(1, 1, 1, 16), cache, invariant=True)
    assert not choices


def test_keys_that_grow_share_one_entry(portable):
    with lookup.trying({}) as choices:
        for length in (20, 100):
            forget_plans()
            check(*inputs(portable, 1, length, 16, heads=(1, 1), batch=1))
    assert len(choices) == 1


def test_a_tuned_config_that_does_not_fit_steps_down(portable, cache_folder, monkeypatch):
    usual, first_call = tile(portable), Launch._first_call

    def refuse_tall_tiles(launch, tensors):
        if 256 in launch._values:
            raise DoesNotFitError
        first_call(launch, tensors)

    write(cache_folder / "tuning.json", entry(portable, {"block_m": 256}))
    monkeypatch.setattr(Launch, "_first_call", refuse_tall_tiles)
    assert tile(portable) == usual


DAMAGE = {
    "cut short": lambda path, x: path.write_bytes(path.read_bytes()[:-40]),
    "not JSON": lambda path, x: path.write_bytes(b""),
    "codec": lambda path, x: path.write_bytes(b"\x80\x04\x95 a pickle"),
    "recursion": lambda path, x: path.write_text("[" * 10**5),
    "not a tuning cache": lambda path, x: path.write_text('{"entries": []}'),
    "newer heedful": lambda path, x: write(path, x, version=2),
    "entries: expected a list": lambda path, x: write(path, entries=None),
    "entry 2: kernel": lambda path, x: write(path, x, 7),
    "entry 1: config": lambda path, x: write(path, x | {"config": {"block_m": "16"}}),
    "entry 1: tuned_us": lambda path, x: write(path, x | {"tuned_us": 0}),
    "larger than the limit": lambda path, x: os.truncate(path, 2**24 + 1),
    "block_m: expected one of": lambda path, x: write(path, x | {"config": {"block_m": 17}}),
    "found 'colour'": lambda path, x: write(path, x | {"config": {"colour": 1}}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_cache_gives_one_warning_and_the_defaults(portable, cache_folder, cause):
    usual, path = tile(portable), cache_folder / "tuning.json"
    write(path, good := entry(portable, {"block_m": 16}))
    DAMAGE[cause](path, good)
    before = path.read_bytes()
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
        assert tile(portable) == tile(portable) == usual
    (message,) = (str(x.message) for x in warned if x.category is UserWarning)
    assert cause in message
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("knobs", "options", "message"),
    [
        ({"block_m": 48}, {}, r"portable_forward: block_m: expected one of \[8, .*found 48"),
        ({"blocks": 64}, {}, "expected one of block_m, .*found 'blocks'"),
        ({"block_m": 256, "block_n": 128}, {"mask": True}, "do not go together"),
    ],
)
def test_a_call_refuses_a_config_that_it_cannot_take(portable, knobs, options, message):
    options = {name: portable.tensor(x) for name, x in options.items()}
    with use_config("portable_forward", **knobs), pytest.raises(ValueError, match=message):
        tile(portable, **options)


def test_use_config_checks_its_arguments():
    with pytest.raises(ValueError, match=r"kernel: expected one of .*found 'forward'"):
        use_config("forward").__enter__()
    with pytest.raises(TypeError, match="block_m: expected an integer"):
        use_config("portable_forward", block_m="64").__enter__()
    assert not lookup.explicit
