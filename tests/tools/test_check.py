"""`heedful check`: heedful passes it, and broken functions do not."""

import codeop
import json
from pathlib import Path

import broken_attention
import pytest
from conftest import HAS_GPU, unavailable
from support import deterministic

from heedful._tools.check.judging import Trial, judge
from heedful._tools.check.running import CASES
from heedful._tools.check.targets import find_target
from heedful._tools.cli import main

BY_TITLE = {case.title: case for case in CASES}
# The interpreter runs one program at a time, in NumPy.
SLOW_TO_INTERPRET = ("65,536", "704 keys", "values with a mean")


def verdict_of(target, case, device="cpu", dtype="float32"):
    return judge(Trial(case, find_target(target), device, dtype))


def paste(lines):
    """One line at a time, as Python's prompt takes them."""
    names, pending = {}, []
    with deterministic(False):  # which undoes what the lines switch on
        for line in [*lines.splitlines(), ""]:
            pending.append(line)
            if statement := codeop.compile_command("\n".join(pending)):
                pending.clear()
                exec(statement, names)
    assert not pending


def assert_reproduces(verdict):
    with pytest.raises(Exception) as caught:
        paste(verdict.reproduction)
    if verdict.raised:
        assert verdict.reason.startswith(caught.type.__name__)
    else:
        assert caught.type is AssertionError


def run(capsys, *arguments):
    try:
        status = main(["check", *map(str, arguments)])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_heedful_passes(backend, case):
    if backend.device == "cpu" and case.cpu_gib:
        pytest.skip("a CPU would take too long over so many scores")
    if backend.interpreted and any(x in case.name for x in SLOW_TO_INTERPRET):
        pytest.skip("the interpreter would take too long over this many programs")
    is_slow = backend.interpreted or backend.name == "vulkan"
    once = case.dtype or (is_slow and case.kind != "extremes" and "huge" not in case.name)
    for dtype in [backend.half] if once else [backend.half, backend.finest]:
        name = str(dtype).removeprefix("torch.")
        verdict = verdict_of(f"heedful-{backend.name}", case, backend.device, name)
        if verdict.status in ("unsupported", "not run"):
            assert backend.name != "torch" or verdict.status == "not run", verdict.reason
            pytest.skip(verdict.reason)
        assert verdict.status == "pass", f"{verdict.reason}\n{verdict.reproduction}"


def test_titles_differ_and_each_kind_has_a_broken_function():
    assert len(BY_TITLE) == len(CASES)
    assert {case.kind for case in CASES} == set(broken_attention.BY_KIND)


@pytest.mark.parametrize("kind", broken_attention.BY_KIND)
def test_each_kind_catches_its_fault_and_reproduces_it(kind):
    if kind == "streams" and not HAS_GPU:
        unavailable("streams", "it needs a GPU")
    device = "cuda" if kind == "streams" else "cpu"
    broken, caught = f"broken_attention:{broken_attention.BY_KIND[kind].__name__}", 0
    for case in CASES:
        if case.kind != kind or case.cpu_gib:
            continue
        if (verdict := verdict_of(broken, case, device)).status == "fail":
            assert_reproduces(verdict)
            # Without the fault, the case passes and the same lines raise nothing.
            assert verdict_of("broken_attention:sound", case, device).status == "pass"
            paste(verdict.reproduction.replace(broken.partition(":")[2], "sound"))
            caught += not verdict.raised or kind == "empty inputs"
    assert caught


def test_a_reproduction_forces_the_back_end():
    """PyTorch's CPU kernel has no dropout, so a refusal shows that it was forced."""
    trial = Trial(BY_TITLE["options: dropout_p"], find_target("flash"), "cpu", "float32")
    with pytest.raises(RuntimeError, match="No available kernel"), pytest.warns(UserWarning):
        paste(trial.script(trial.steps()))


def test_refusals_are_unsupported_and_give_their_reason():
    refused = verdict_of("flash", BY_TITLE["layouts: every other channel of v"])
    assert refused.status == "unsupported" and "stride" in refused.reason
    assert verdict_of("heedful-hopper", BY_TITLE["options: scale"]).status == "unsupported"


def test_a_large_case_is_not_run_without_the_memory(monkeypatch):
    monkeypatch.setattr("heedful._tools.check.case._free_bytes", lambda device: 2**30)
    verdict = verdict_of("heedful", BY_TITLE["large: a mask of 66,000 by 66,000"])
    assert verdict.status == "not run" and "GiB" in verdict.reason


def test_a_crash_a_hang_and_an_error_each_cost_one_case(capsys, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import broken_attention as inner")
    monkeypatch.chdir(tmp_path)
    flags = (
        "--filter",
        "^options: (?!a learnt)",
        "--device",
        "cpu",
        "--timeout",
        3,
        "--json",
        "found.json",
    )
    status, out, _ = run(capsys, "mine:inner.unruly", "heedful", "--backend", "torch", *flags)
    found = json.loads(Path("found.json").read_text())
    theirs, ours = found["results"][:5], found["results"][5:]
    assert (status, found["format"]) == (1, 1)
    assert [(x["status"], x["reason"][:19]) for x in theirs] == [
        ("fail", "the process crashed"),
        ("fail", "no answer within 3 "),
        ("fail", "OSError: \x1b[2J[bold]"),
        ("unsupported", "no \x1b[31mgroups"),
        ("pass", ""),
    ]
    assert [(x["target"], x["status"]) for x in ours] == [("heedful-torch", "pass")] * 5
    assert all(x["reproduction"] in out for x in theirs[:3])
    assert "options: scale FAIL pass" in " ".join(out.split())
    assert "[bold]" in out and "noise" not in out and out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["flex"], "expected module:function"),
        (["os:getcwd; 1"], "expected module:function"),
        (["math:pi"], "expected a function, found float"),
        (["sdpa", "--backend", "torch"], "--backend"),
        (["--filter", "("], "--filter"),
        (["--filter", "no such case"], "matches no case"),
        (["--device", "cuda:99"], "--device"),
        (["--json", "no/such/folder.json"], "can be written"),
        (["--device", "cpu", "--filter", "^streams"], "nothing was checked"),
    ],
    ids=str,
)
def test_unusable_input_is_one_line(capsys, arguments, complaint):
    status, _, error = run(capsys, *arguments)
    assert status == 2 and complaint in error and error.count("\n") == 1


@pytest.mark.parametrize("arguments", [["heedful-vulkan"], ["heedful", "--backend", "vulkan"]])
def test_vulkan_gets_cpu_tensors_beside_a_gpu(arguments, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    _, printed, _ = run(capsys, "math", *arguments, "--filter", "a negative scale")
    assert printed.startswith("CPU; torch")
