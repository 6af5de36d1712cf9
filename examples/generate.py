"""Answer a batch of prompts with a language model, its attention and cache served by heedful."""

import argparse
import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import heedful
from heedful.integrations.transformers import HeedfulCache, register


def answer(
    prompts: list[str],
    model_name: str,
    new_tokens: int,
    quant: str | None,
    backend: str | None = None,
) -> list[str]:
    # With Vulkan, the rest of the model runs on the CPU.
    cache_device = "vulkan" if backend == "vulkan" else None
    device = "cuda" if torch.cuda.is_available() and cache_device is None else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    register()
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        model_name, attn_implementation="heedful", dtype=dtype
    ).to(device)

    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(
        prompts, add_special_tokens=not tokenizer.chat_template, padding=True, return_tensors="pt"
    ).to(device)
    length = batch.input_ids.shape[1]
    context = getattr(model.config, "max_position_embeddings", length + new_tokens)
    if length + new_tokens > context:
        raise SystemExit(
            f"the longest prompt's {length:,} tokens and {new_tokens:,} new ones "
            f"exceed the model's context of {context:,}"
        )

    # On a GPU, `generate` compiles the decoding step for this cache and replays it as a CUDA graph.
    cache = HeedfulCache(model.config, length + new_tokens, quant, device=cache_device)
    with heedful.use_backend(backend) if backend else contextlib.nullcontext():
        tokens = model.generate(
            **batch, past_key_values=cache, max_new_tokens=new_tokens, do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
        )  # fmt: skip
    return tokenizer.batch_decode(tokens[:, length:], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--new-tokens", type=int, default=64, help="the most in each answer")
    parser.add_argument("--quant", choices=("fp8", "int8", "int4"), help="the cache's format")
    parser.add_argument(
        "--backend", choices=("hopper", "triton", "torch", "vulkan"), help="default: the best"
    )
    arguments = parser.parse_args()
    if arguments.new_tokens < 1:
        parser.error(f"--new-tokens must be 1 or more, not {arguments.new_tokens}")
    if not all(prompt.strip() for prompt in arguments.prompts):
        parser.error("a prompt is empty")
    try:
        answers = answer(
            arguments.prompts,
            arguments.model,
            arguments.new_tokens,
            arguments.quant,
            arguments.backend,
        )
    except OSError as error:
        parser.error(f"cannot load {arguments.model}: {error}")
    except heedful.UnsupportedError as refusal:
        raise SystemExit(str(refusal)) from None
    for prompt, text in zip(arguments.prompts, answers, strict=True):
        print(f"> {prompt}\n{text.strip()}\n")


if __name__ == "__main__":
    main()
