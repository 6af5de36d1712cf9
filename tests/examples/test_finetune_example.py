"""examples/finetune.py learns from packed documents as `sdpa` does from the same ones unpacked."""

import itertools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import HAS_GPU, require_module
from torch.nn.utils.rnn import pad_sequence

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 24,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": 4},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}
WORDS = ["<end>", "<unknown>", "the", "cat", "dog", "sat", "ran", "café"]


@pytest.fixture(scope="module")
def example():
    require_module("transformers")
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))
    names["register"]()
    return SimpleNamespace(**names)


def tiny_model(name, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@pytest.fixture(scope="module")
def tokenizer(example):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


@pytest.fixture
def run(example, tokenizer, tmp_path, monkeypatch, capsys):
    """The command, on a file with these bytes and a tiny model in a folder."""
    monkeypatch.chdir(tmp_path)
    tiny_model("llama", "sdpa").save_pretrained("model")
    tokenizer.save_pretrained("model")

    def run(content, *options):
        if content is not None:
            Path("text.txt").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["finetune.py", "text.txt", "--model", "model", *options])
        example.main()
        return capsys.readouterr().out

    return run


def padded(row):
    labels = pad_sequence([torch.tensor(x) for x in row], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_follows_sdpa_on_unpacked_documents(example, name):
    documents = [torch.randint(32, (length,)).tolist() for length in (2, 17, 5, 9, 24, 3, 12, 7)]
    rows = list(itertools.islice(example.fill_rows(documents, 48), 16))

    def curve(attention, collate):
        model = tiny_model(name, attention).to("cuda" if HAS_GPU else "cpu")
        return torch.tensor(list(example.train(model, map(collate, rows), 3e-3)))

    def leaky(row):
        """With a padding mask, `sdpa` lets packed documents see each other."""
        batch = example.pack(row)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    ours, sdpa = curve("heedful", example.pack), curve("sdpa", padded)
    tolerance = 0.03 if HAS_GPU else 1e-4  # a GPU trains in bfloat16
    assert (ours - sdpa).abs().max() < tolerance < (curve("sdpa", leaky) - sdpa).abs().max()
    assert ours[-2:].mean() < 0.8 * ours[:2].mean()


def test_an_epoch_predicts_every_token_once(example, tokenizer):
    texts = ["the cat sat " * 4, "dog", "the dog ran"]
    documents = example.tokenize(texts, tokenizer, 5)
    rows, predicted = example.fill_rows(documents, 7), []
    expected = [token for ids in tokenizer(texts).input_ids for token in [*ids[1:], 0]]
    while len(predicted) < len(expected):
        labels = example.pack(next(rows))["labels"]
        assert labels.numel() <= 7
        predicted += labels[labels >= 0].tolist()
    assert sorted(predicted) == sorted(expected)


def test_a_file_from_windows_trains_the_same_and_the_model_is_saved(example, run):
    clean = run("the cat sat\nthe café\n".encode(), "--steps", "2")
    messy = "\ufeffthe cat sat \r\n\r\n \r\nthe café".encode()
    assert run(messy, "--steps", "2", "--output", "tuned") == clean
    assert clean.startswith("2 documents, 7 tokens\nstep 1: loss ")
    before, after = (example.load(folder)[0].lm_head.weight for folder in ("model", "tuned"))
    assert not torch.equal(before, after)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read text.txt"),
        (b" \r\n\n", [], "holds no text"),
        ("café".encode("cp1252"), [], "is not UTF-8"),
        ("cat".encode("utf-16-le"), [], "is not UTF-8"),
        (b"<end>", [], "no document of two tokens"),
        (b"cat", ["--steps", "0"], "--steps: expected"),
        (b"cat", ["--tokens", "1"], "--tokens: expected"),
        (b"cat", ["--learning-rate", "nan"], "--learning-rate: expected"),
        (b"cat", ["--model", "."], "cannot load"),
        (b"cat", ["--output", "text.txt"], "cannot make the folder"),
    ],
)
def test_bad_input_gets_one_line(run, content, options, message):
    with pytest.raises(SystemExit, match=message) as stop:
        run(content, *options)
    assert "\n" not in stop.value.code
