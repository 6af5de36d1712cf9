"""The kernels compile, fit and use the matrix units, on each Triton. No GPU is needed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import require_module, unavailable
from export_cases import KERNEL_CASES as EXPORTS

# The Makefile installs the oldest and newest releases beside the one that came with PyTorch. Gluon
# changes with every release, so that one compiles the Gluon kernels too.
RELEASES = ["3.6.0", "3.9.0"]
CASES = {
    "hopper": [
        ("sm90", "hopper", "bfloat16", 64, 64, "causal"),
        ("sm90", "hopper", "float16", 128, 128, "causal"),
        ("sm90", "hopper", "bfloat16", 192, 256, "mask"),
        ("sm90", "hopper", "bfloat16", 72, 128, "everything"),
        ("sm90", "hopper", "bfloat16", 512, 264, "causal"),
    ],
    "hopper-caches": [
        ("sm90", "hopper", "bfloat16", 128, 128, {"page_size": 16}),
        ("sm90", "hopper", "bfloat16", 128, 128, {"quant": "int4"}),
        ("sm90", "hopper", "float16", 72, 64, {"quant": "fp8", "tokens": 3, "options": True}),
        ("sm90", "hopper", "bfloat16", 128, 128, {"tokens": 700}),
        ("sm90", "hopper", "bfloat16", 128, 128, {"tokens": 700, "quant": "int4", "page_size": 16}),
        ("sm90", "hopper", "float16", 256, 256, {"tokens": 100, "quant": "fp8"}),
        ("sm90", "hopper", "bfloat16", 128, 128, "fbgemm"),
    ],
    "hopper-steps": [
        ("sm90", "hopper", "bfloat16", 128, 128, "step"),
        ("sm90", "hopper", "bfloat16", 128, 128, "step-tree-int8"),
        ("sm90", "hopper", "bfloat16", 576, 512, "step-latent-indices"),
        ("sm90", "hopper", "bfloat16", 576, 512, "step-latent-indices-int8"),
        ("sm90", "hopper", "bfloat16", 128, 128, "blocks"),
        ("sm90", "hopper", "bfloat16", 128, 128, "causal+fp8"),
    ],
    "hopper-training": [
        ("sm90", "hopper", "bfloat16", 128, 128, "causal-backward"),
        ("sm90", "hopper", "bfloat16", 192, 256, "causal-backward"),
        ("sm90", "hopper", "float16", 64, 64, "everything-training"),
        ("sm90", "hopper", "bfloat16", 64, 64, "segments"),
    ],
    "triton-training": [
        ("sm90", "triton", "bfloat16", 128, 128, "causal-backward"),
        ("sm80", "triton", "bfloat16", 64, 64, "everything-training"),
        ("sm86", "triton", "bfloat16", 192, 128, "causal-backward"),
        ("sm75", "triton", "float16", 64, 64, "causal-backward"),
        ("gfx942", "triton", "bfloat16", 128, 128, "mask-backward"),
    ],
    "triton": [
        ("sm90", "triton", "bfloat16", 128, 128, "causal"),
        ("sm90", "triton", "float16", 64, 64, "causal"),
        ("sm90", "triton", "float16", 64, 64, "mask"),
        ("sm90", "triton", "float32", 128, 128, "causal"),
        ("sm80", "triton", "bfloat16", 128, 128, "everything"),
        ("sm80", "triton", "float16", 5, 3, "causal"),
        ("sm80", "triton", "float32", 512, 512, "mask"),
        ("sm86", "triton", "bfloat16", 192, 128, "causal"),
        ("sm75", "triton", "float16", 192, 128, "causal"),
        ("gfx942", "triton", "bfloat16", 192, 128, "everything"),
        ("gfx942", "triton", "float32", 512, 512, "causal"),
        ("sm100", "triton", "bfloat16", 256, 256, "causal"),
        ("gfx1100", "triton", "float16", 128, 128, "causal"),
    ],
    "triton-eight-bit": [
        ("sm90", "triton", "bfloat16", 128, 128, "causal+int8"),
        ("sm90", "triton", "bfloat16", 128, 128, "mask+fp8"),
        ("sm89", "triton", "float16", 256, 256, "causal+fp8"),
        ("sm80", "triton", "bfloat16", 128, 128, "causal+int8"),
        ("sm80", "triton", "float16", 64, 64, "everything+fp8"),
    ],
    "hopper-functions": [("sm90", "hopper", "bfloat16", 128, 128, "functions-training")],
    "triton-functions": [
        ("sm90", "triton", "bfloat16", 64, 64, "functions-training"),
        ("sm80", "triton", "bfloat16", 64, 64, {"functions": True}),
    ],
    "triton-caches": [
        ("sm90", "triton", "bfloat16", 128, 128, {"quant": "int8", "tokens": 40}),
        ("sm80", "triton", "bfloat16", 64, 64, {"quant": "fp8", "options": True}),
        ("sm86", "triton", "float16", 256, 256, {"page_size": 16}),
        ("sm75", "triton", "float16", 64, 64, {"quant": "fp8"}),
        ("gfx942", "triton", "bfloat16", 128, 128, {"quant": ("int4", "fp8"), "page_size": 16}),
        ("gfx950", "triton", "bfloat16", 64, 64, "rotary"),
        ("gfx942", "triton", "float16", 72, 64, {"quant": "int8", "tokens": 300}),
    ],
    "triton-steps": [
        ("sm90", "triton", "bfloat16", 128, 128, "step-tree-int8"),
        ("sm90", "triton", "float16", 64, 64, "step-tree-functions"),
        ("sm90", "triton", "bfloat16", 128, 128, "step-invariant"),
        ("sm80", "triton", "float16", 64, 64, "step-pool"),
        ("sm90", "triton", "bfloat16", 576, 512, "step-latent-indices-int8"),
        ("sm90", "triton", "bfloat16", 576, 512, "top-k"),
        ("gfx942", "triton", "bfloat16", 128, 128, "top-k"),
    ],
}

ATTENDING = "ward", "decode", "hopper_cached", "hopper_latent", "hopper_blocks", "hopper_eight_bit"

TARGETS = ["sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]
TARGETS += ["gfx90a", "gfx942", "gfx950", "gfx1100"]
# Every portable kernel but `finish_rows`, which only `hopper` launches.
ON_EVERY_TARGET = [
    (64, "everything-training"),
    *((dim, "causal-training") for dim in (128, 256, 512)),
    (64, "segments"),
    (64, "rotary"),
    (128, "two-launches"),
    (128, {"quant": ("int4", "fp8"), "page_size": 16}),
    (256, {"tokens": 40}),
    (512, {}),
]
PORTABLE = {
    *("portable_forward", "portable_backward", "portable_decode", "bias_gradient"),
    *("summarise_mask", "prepare_rows", "reserve_slots", "write_rows", "rotate_rows"),
    *("attend_part", "merge_parts", "add_span_rows", "screen_boundaries", "join_segment"),
}


def run_offline(script, release, *arguments):
    require_module("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if release != "installed":
        folder = Path(sys.prefix, "triton", release)
        if not folder.is_dir():
            unavailable("other-tritons", f"there is no {folder}")
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, Path(__file__).parent.with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("release", "family"),
    [*itertools.product(RELEASES, CASES), *(("installed", x) for x in CASES if "hopper" in x)],
)
def test_kernels_compile(release, family):
    version, compiled = run_offline("compile_offline.py", release, json.dumps(CASES[family]))
    assert release in ("installed", version)
    for case, kernels in zip(CASES[family], compiled, strict=True):
        assert all(x["needed_by_first_call"] for x in kernels), (case, kernels)
        assert all(x["shared_bytes"] <= x["shared_limit"] for x in kernels), (case, kernels)
        if case[0] != "sm75":  # for which Triton has no matrix instructions
            attending = [x for x in kernels if x["kernel"].endswith(ATTENDING)]
            assert attending, case
            for kernel in attending:
                assert_well_compiled(case, kernel)


@pytest.mark.parametrize("release", [*RELEASES, "installed"])
def test_descriptors_are_encoded_as_by_triton_and_once_for_each_address(release):
    records = run_offline("launch_offline.py", release)
    # Q, K, V and the output; then other inputs; then the first again.
    assert records == [{"same": True, "encodings": count} for count in (4, 3, 0)]


def test_the_launcher_that_is_built_beside_a_kernel_is_the_one_that_loads_it():
    assert run_offline("builds_offline.py", "3.6.0") == [{"early": 1, "same": True}] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_every_portable_kernel_fits_every_target(target):
    dtype = "float16" if target == "sm75" else "bfloat16"
    cases = [(target, "triton", dtype, dim, dim, kind) for dim, kind in ON_EVERY_TARGET]
    cases.append((target, "triton", "float32", 512, 512, "causal"))
    compiled = run_offline("compile_offline.py", "installed", json.dumps(cases))[1]
    wide = {"write_scores", "multiply_scores"} if target == "sm90" else set()
    overlapping = {"merge_splits"} if target in ("sm90", "sm100", "sm120") else set()
    assert {x["kernel"] for kernels in compiled for x in kernels} == PORTABLE | wide | overlapping
    for case, kernels in zip(cases, compiled, strict=True):
        for kernel in kernels:
            assert kernel["shared_bytes"] <= kernel["shared_limit"], (case, kernel)
            # Triton has no matrix instructions for sm75, nor for float32 on RDNA.
            scalar = target == "sm75" or (target, case[2]) == ("gfx1100", "float32")
            if kernel["kernel"].endswith(("ward", "decode", "gradient", "_part")):
                assert (kernel["products"] == 0) == scalar, (case, kernel)
                assert (kernel["scalar_products"] > 0) == scalar, (case, kernel)


@pytest.mark.parametrize(("release", "target"), [("3.6.0", "sm90"), ("3.9.0", "gfx942")])
def test_a_search_compiles_in_other_processes(release, target):
    """The process that measures must find those binaries, and compile nothing again."""
    found = run_offline("search_offline.py", release, target)
    assert len({x["hash"] for x in found}) == len(found) > 2
    assert all(x["was_cached"] and x["same_resources"] for x in found), found


def test_kernels_copied_for_standalone_packages_serve_every_size():
    kernels = run_offline("standalone_offline.py", "installed", "interpreter", *EXPORTS)
    assert len(kernels) == len(EXPORTS)
    assert all(kernels), "each case must have launched one"


@pytest.mark.parametrize(
    ("release", "target", "exports"),
    [
        ("3.6.0", "sm90", ["static", "decode", "small-decode", "decomposed-cache"]),
        ("installed", "sm90", ["causal", "paged-decode", "one-row-decode"]),
        ("3.9.0", "gfx942", ["options", "small-decode", "fused-cache"]),
    ],
)
def test_kernels_copied_for_standalone_packages_compile(release, target, exports):
    for kernels in run_offline("standalone_offline.py", release, target, *exports):
        attending = kernels[-2 if kernels[-1]["kernel"] == "merge_parts" else -1]
        assert attending["kernel"] in ("portable_forward", "portable_decode", "attend_part")
        assert attending["shared_bytes"] <= attending["shared_limit"]
        assert attending["products"] > 0
        assert attending["wide_loads"] > 0, "Inductor lost the tensors' alignment"


def test_no_package_is_built_on_a_guess_at_what_its_kernels_write():
    with pytest.raises(AssertionError, match="cannot analyse a kernel of Triton"):
        run_offline("standalone_offline.py", "installed", "unanalysed", "causal")


def assert_well_compiled(case, kernel):
    assert kernel["products"] > 0, case
    assert kernel["idle_barriers"] == 0, case
    if "+" in str(case[-1]):  # 8-bit products
        assert any(x.startswith("I") for x in kernel["product_kinds"]), (case, kernel)
        has_fp8 = case[-1].endswith("fp8") and case[0] != "sm80"
        assert any(x.startswith("Q") for x in kernel["product_kinds"]) == has_fp8, (case, kernel)
        most = 64 if kernel["kernel"] == "hopper_eight_bit" else 32  # it has three warpgroups
        assert kernel["spills"] <= most or case[-1].startswith("everything"), (case, kernel)
    if kernel["kernel"] == "hopper_decode":
        assert kernel["spills"] == 0, case
    if case[2] != "float32" and kernel["kernel"].endswith("ward"):
        # ptxas puts a wait after every product when it gives up on overlapping them.
        assert kernel["waits"] < kernel["products"] / 2, (case, kernel)
        # Small changes in branching make Triton lay the softmax out badly, at a cost of 30%.
        # The terms of a table's gradient do move, to the layout of their atomics.
        adds_to_table = case[-1] == "functions-training" and kernel["kernel"].endswith("backward")
        assert kernel["moved_scores"] <= adds_to_table, (case, kernel)
