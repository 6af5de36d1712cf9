"""Whole models through `heedful.export`: the matrix and the Whisper example."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU, download, require_module

from heedful._export.graphs import arguments_of

ROOT = Path(__file__).parents[2]
SPEECH = ROOT / "tests" / "data" / "speech.flac"
DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def script(monkeypatch):
    def load(path, *needs):
        for name in needs:
            require_module(name)
        monkeypatch.syspath_prepend((ROOT / path).parent)
        return importlib.import_module(Path(path).stem)

    return load


@pytest.fixture
def compiler(aot_inductor):
    # Optimising the wrapper is much of a small package's compilation.
    with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        yield


@pytest.fixture
def matrix(script):
    return script("benchmarks/export_matrix.py", "transformers", "torchao")


def table_rows(output):
    lines = (line.strip("| ").split("|") for line in output.splitlines() if line.startswith("| "))
    header, *rows = ([x.strip() for x in line] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def skip_compilation(monkeypatch, change=lambda arguments: {}):
    """A package is then its program, with a change to each attention node's arguments."""
    programs = {}

    def keep(program, package_path):
        for module in program.graph_module.modules():
            for node in module.graph.nodes:
                if re.search("standalone_.*attention", str(node.target)):
                    arguments = arguments_of(node)
                    node.args = tuple((arguments | change(arguments)).values())
        programs[package_path] = program.module()
        Path(package_path).touch()

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", keep)
    monkeypatch.setattr(torch._inductor, "aoti_load_package", programs.pop)


@pytest.mark.parametrize(
    ("model", "weights", "part"),
    [("whisper-small", "int4-packed", "decoder"), ("Voxtral-Mini-3B", "int4-encoder", "encoder")],
)
def test_tiny_cells_are_packaged_and_right(matrix, compiler, capsys, model, weights, part):
    matrix.main(["--tiny", "--model", model, "--weights", weights, "--part", part, "--rounds", "1"])
    (row,) = table_rows(capsys.readouterr().out)
    assert row["verdict"] == "ok" and float(row["speed-up"]) > 0
    assert ("tile-packed" in row["weights"]) == (HAS_GPU and weights == "int4-packed")


def test_every_tiny_cell_exports_and_is_right(matrix, monkeypatch, capsys):
    skip_compilation(monkeypatch)
    matrix.main(["--tiny", "--rounds", "1"])
    rows = table_rows(output := capsys.readouterr().out)
    assert [row["verdict"] for row in rows] == ["ok"] * 18
    assert [row["unit"] for row in rows] == ["ms", "tokens/s"] * 9
    assert all("random" in row["layers"] for row in rows)
    assert "in the geometric mean of 9" in output


@pytest.mark.parametrize("model", ["whisper-small", "Voxtral-Mini-3B"])
@pytest.mark.parametrize(
    ("fault", "verdicts"),
    [
        (lambda given: {"scale": given["scale"] * 1.1}, ["WRONG", "WRONG"]),
        (lambda given: {"left": 8} if "lengths" in given else {}, ["ok", "WRONG"]),
    ],
    ids=["scale", "forgetful cache"],
)
def test_the_matrix_fails_on_wrong_attention(matrix, monkeypatch, capsys, model, fault, verdicts):
    skip_compilation(monkeypatch, fault)
    with pytest.raises(SystemExit, match="of 2 rows failed"):
        matrix.main(["--tiny", "--model", model, "--weights", "bf16", "--rounds", "1"])
    assert [row["verdict"] for row in table_rows(capsys.readouterr().out)] == verdicts


def test_the_bars_follow_the_times(matrix):
    times = [("encoder", (2, 1.8)), ("decoder", (1, 1)), ("decoder", (1, 1.44))]
    none_slower, decoding = matrix.bars([(x, matrix.Result("ok", seconds=y)) for x, y in times])
    assert none_slower.endswith("MISSED (least 0.90)") and decoding.endswith("met (1.20)")


def test_the_matrix_fails_if_a_node_is_left(matrix, monkeypatch, capsys):
    monkeypatch.setattr(matrix, "replace_sdpa", lambda x: (x, ["one"], {"two": "it has dropout"}))
    skip_compilation(monkeypatch)
    with pytest.raises(SystemExit, match="2 of 2 rows failed"):
        matrix.main(["--tiny", "--model", "whisper-small", "--weights", "bf16"])
    assert "it has dropout" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("weights", "counts"), [("bf16", [0, 0]), ("int4-encoder", [6, 0]), ("int4-packed", [6, 10])]
)
def test_cells_quantize_the_linears_that_they_name(matrix, weights, counts):
    from torchao.utils import TorchAOBaseTensor

    for part, kind, count in zip(matrix.PARTS, matrix.WEIGHTS[weights], counts, strict=True):
        built = matrix.build(matrix.Recipe("whisper-small", part, kind, DEVICE, tiny=True))
        assert sum(isinstance(x, TorchAOBaseTensor) for x in built.whole.parameters()) == count


@pytest.fixture
def example(script, monkeypatch, capsys):
    module = script("examples/export_whisper.py", "transformers", "soundfile", "scipy")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["export_whisper.py", *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def whisper():
    return download("openai/whisper-tiny")


def test_the_example_transcribes_with_packages(example, whisper, compiler, tmp_path):
    import soundfile

    text = example(SPEECH, tmp_path / "packages", "--model", whisper)
    assert "cold-hearted and rather selfish" in text
    # The second piece starts the caches afresh.
    samples, rate = soundfile.read(SPEECH)
    first = [*samples, *[0.0] * (30 * rate - len(samples))]
    soundfile.write(tmp_path / "long.wav", [*first, *samples], rate)
    assert example(tmp_path / "long.wav", tmp_path / "packages").split() == text.split() * 2


def test_a_failed_export_leaves_nothing(example, whisper, monkeypatch, capsys, tmp_path):
    def fill_the_disk(program, package_path):
        Path(package_path).touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", fill_the_disk)
    with pytest.raises(SystemExit):
        example(SPEECH, tmp_path / "packages", "--model", whisper)
    assert "No space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.wav", "new"], "there is no file absent.wav"),
        (["gpt2/config.json", "new"], "cannot read gpt2/config.json as audio"),
        (["empty.wav", "new"], "holds no samples"),
        ([SPEECH, "absent/new"], "there is no folder absent"),
        ([SPEECH, "gpt2"], "holds no packages"),
        ([SPEECH, "new", "--model", "gpt2"], "it is a gpt2 model, not Whisper"),
        ([SPEECH, "done", "--model", "gpt2"], "already holds a model"),
        ([SPEECH, "done"], "cannot load the packages in done"),
    ],
)
def test_the_example_explains_bad_input(example, monkeypatch, capsys, tmp_path, arguments, message):
    import soundfile

    monkeypatch.chdir(tmp_path)
    soundfile.write("empty.wav", [], 16000)
    for name in ("gpt2/config.json", "done/encoder.pt2", "done/step.pt2"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit):
        example(*arguments)
    assert message in capsys.readouterr().err
    assert not Path("new").exists()
