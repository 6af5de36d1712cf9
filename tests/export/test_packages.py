"""Saved programs and AOTInductor packages, run in a fresh process."""

import subprocess
import sys

import pytest
import torch
from conftest import HAS_GPU
from export_cases import CASES, SCORE_MOD, cached_case

from heedful.export import decompose, standalone

DEVICE = "cuda" if HAS_GPU else "cpu"
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
# Runs a package, or a saved program, on saved inputs. None in `sys.modules` makes an import fail.
FRESH_PROCESS = """
import sys, torch
folder, form, heedful = sys.argv[1:]
if heedful == "absent":
    sys.modules["heedful"] = sys.modules["triton"] = None
else:
    import heedful
if form == "package":
    run = torch._inductor.aoti_load_package(f"{folder}/model.pt2")
else:
    run = torch.export.load(f"{folder}/model.pt2").module()
torch.save([run(*x) for x in torch.load(f"{folder}/inputs")], f"{folder}/outputs")
"""


def run_in_fresh_process(case, folder, form, heedful_is):
    inputs = [case.inputs(DEVICE, DTYPE, *sizes) for sizes in case.sizes]
    torch.save(inputs, folder / "inputs")
    command = [sys.executable, "-c", FRESH_PROCESS, folder, form, heedful_is]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    module = case.module(DEVICE, DTYPE)
    for given, results in zip(inputs, torch.load(folder / "outputs"), strict=True):
        case.judge(module, results, given)


def test_a_decomposed_program_loads_without_heedful(tmp_path):
    case = CASES["fused-cache"]
    torch.export.save(decompose(case.export(DEVICE, DTYPE)), tmp_path / "model.pt2")
    run_in_fresh_process(case, tmp_path, "program", "absent")


@pytest.fixture
def check_package(aot_inductor, tmp_path):
    def check(case, change, heedful_is):
        program = change(case.export(DEVICE, DTYPE))
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        run_in_fresh_process(case, tmp_path, "package", heedful_is)

    return check


def test_a_package_counts_the_tokens_of_a_single_row(check_package):
    case = cached_case(True, [(x, 1) for x in range(4)], dynamic=False, batch=1, truncates=False)
    check_package(case, standalone, "absent")


@pytest.mark.parametrize("name", CASES if HAS_GPU else ["options", "decomposed-cache"])
@pytest.mark.parametrize("heedful_is", ["absent", "imported"])
def test_packages_run_in_a_fresh_process(name, heedful_is, check_package):
    change = standalone if heedful_is == "absent" else lambda program: program
    check_package(CASES[name], change, heedful_is)


def test_a_package_keeps_a_score_mod(check_package):
    check_package(SCORE_MOD, lambda program: program, "imported")
