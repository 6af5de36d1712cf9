"""Fine-tune a language model on packed documents, its attention served by heedful.

Each line that is not blank is a document, and each step packs whole documents into one row without
padding. A document that is longer than the row, or than the model's context, is cut into several.
It trains with AdamW, and on a GPU under bfloat16 autocast.
"""

import argparse
import itertools
import math
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)

from heedful.integrations.transformers import register

Document = list[int]
Batch = dict[str, torch.Tensor | int]


def read_documents(path: Path) -> list[str]:
    """One document a line."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text; save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text; save it as UTF-8")
    documents = [line.strip() for line in text.split("\n") if line.strip()]
    if not documents:
        sys.exit(f"{path} holds no text")
    return documents


def tokenize(texts: list[str], tokenizer: PreTrainedTokenizerBase, longest: int) -> list[Document]:
    """A text of more than `longest` tokens becomes several documents."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = []
    for ids in tokenizer(texts).input_ids:
        tokens = ids if ids[-1:] == end else ids + end
        # Pieces share a token, because nothing predicts the first of each.
        documents += [tokens[at : at + longest] for at in range(0, len(tokens) - 1, longest - 1)]
    return documents


def fill_rows(documents: list[Document], row_tokens: int) -> Iterator[list[Document]]:
    """Whole documents, shuffled again for each epoch, in groups of at most `row_tokens` tokens."""
    shuffler = random.Random(0)
    while documents:
        row, room = [], row_tokens
        for document in shuffler.sample(documents, len(documents)):
            if len(document) > room:
                yield row
                row, room = [], row_tokens
            row.append(document)
            room -= len(document)
        yield row


def pack(row: list[Document]) -> Batch:
    """One sequence with no padding. Positions restart, and no label crosses a boundary."""
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": document} for document in row])


def train(model: PreTrainedModel, batches: Iterable[Batch], rate: float) -> Iterator[float]:
    """Take one step for each batch, and yield its loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    device = model.device
    for batch in batches:
        inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, one document a line")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=1024, help="the most in one step")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        sys.exit(f"--steps: expected 1 or more, found {arguments.steps}")
    if arguments.tokens < 2:
        sys.exit(f"--tokens: expected 2 or more, found {arguments.tokens}")
    if not 0 < arguments.learning_rate < math.inf:
        sys.exit(f"--learning-rate: expected a positive number, found {arguments.learning_rate}")
    return arguments


def load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    register()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="heedful", dtype=torch.float32
        )
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {str(error).splitlines()[0]}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def main() -> None:
    arguments = parse_arguments()
    texts = read_documents(arguments.text)
    logging.set_verbosity_error()  # the tokenizer warns of long texts, which are cut later
    logging.disable_progress_bar()
    model, tokenizer = load(arguments.model)
    longest = min(arguments.tokens, getattr(model.config, "max_position_embeddings", math.inf))
    documents = tokenize(texts, tokenizer, longest)
    if not documents:
        sys.exit(f"{arguments.text} holds no document of two tokens or more")
    if arguments.output:
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)  # fail before the training
        except OSError as error:
            sys.exit(f"cannot make the folder {arguments.output}: {error.strerror}")

    print(f"{len(documents)} documents, {sum(map(len, documents))} tokens")
    torch.manual_seed(0)
    rows = itertools.islice(fill_rows(documents, arguments.tokens), arguments.steps)
    for step, loss in enumerate(train(model, map(pack, rows), arguments.learning_rate), 1):
        print(f"step {step}: loss {loss:.4f}", flush=True)
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
