"""A small serving engine: chunked prompts, decoding, and requests that come and go.

    python examples/serve.py "Name three rivers." "Why is the sky blue?"

Each step packs the tokens of every running request into one call for each layer. On a GPU a step is
the replay of a CUDA graph, which serves any mix of requests up to its number of tokens.
"""

import argparse
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import heedful

PAGE_SIZE = 16


@dataclass
class Request:
    prompt: list[int]
    most_new_tokens: int
    answer: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens the cache holds

    @property
    def pages(self) -> int:
        return -(-(len(self.prompt) + self.most_new_tokens) // PAGE_SIZE)

    @property
    def pending(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


def attend(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, engine: "Engine",
    scaling: float, sliding_window: int | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """transformers' attention function. The step's tokens come as one batch item."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out = heedful.varlen_cached_attention(
        q, engine.caches[layer.layer_idx], engine.boundaries, len(q), k, v, scale=scaling,
        window=sliding_window and (sliding_window - 1, 0), softcap=others.get("softcap"),
        sinks=others.get("s_aux"),
    )  # fmt: skip
    return out[None], None


class Engine:
    """Serves up to `rows` requests at once, and `step_tokens` of their tokens in each step."""

    def __init__(
        self, model: PreTrainedModel, rows: int = 8, step_tokens: int = 256, capacity: int = 2048,
        pages: int = 512, quant: str | None = None,
    ) -> None:  # fmt: skip
        AttentionInterface.register("engine", attend)
        model.set_attn_implementation("engine")
        self.model, config = model, model.config
        dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        form = {"dtype": model.dtype, "device": model.device, "quant": quant, "pages": pages}
        self.caches = [
            heedful.KVCache(
                rows, config.num_key_value_heads, capacity, dim, page_size=PAGE_SIZE, **form
            )
            for _ in range(config.num_hidden_layers)
        ]
        self.waiting: deque[Request] = deque()
        self.running: list[Request | None] = [None] * rows
        self._pages, self._step_tokens = pages, max(step_tokens, rows)
        ends = model.generation_config.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        # A graph reads the same tensors at each replay.
        zeros = functools.partial(torch.zeros, dtype=torch.long, device=model.device)
        self.boundaries, self._inputs = zeros(rows + 1), zeros(2, self._step_tokens)
        self._graphs = {}
        if model.device.type == "cuda":
            self._graphs = {size: self._capture(size) for size in (rows, self._step_tokens)}

    def add(self, request: Request) -> None:
        room = min(self.caches[0].capacity, self._pages * PAGE_SIZE)
        if not request.prompt or len(request.prompt) + request.most_new_tokens > room:
            raise ValueError(f"expected a prompt, and at most {room} tokens with the answer")
        self.waiting.append(request)

    def run(self) -> Iterator[Request]:
        """Yields each request as it ends. More can be added meanwhile."""
        while self.waiting or any(self.running):
            yield from self.step()

    def step(self) -> list[Request]:
        """Returns the requests that ended."""
        self._admit()
        counts = self._share_tokens()
        tokens, positions = [], []
        for request, count in zip(self.running, counts, strict=True):
            if request:
                tokens += request.pending[:count]
                positions += range(request.cached, request.cached + count)
        self._inputs[:, : len(tokens)] = torch.tensor([tokens, positions])
        self.boundaries.copy_(torch.tensor([0, *itertools.accumulate(counts)]))
        fitting = (graph for size, graph in self._graphs.items() if size >= len(tokens))
        following = next(fitting, functools.partial(self._forward, len(tokens)))().tolist()

        ended = []
        for row, request in enumerate(self.running):
            if request is None:
                continue
            request.cached += counts[row]
            if not request.pending:
                request.answer.append(following[row])
                if following[row] in self._ends or len(request.answer) >= request.most_new_tokens:
                    ended.append(request)
                    self.running[row] = None
                    for cache in self.caches:
                        cache.reset(row)  # its pages go back to the pool
        return ended

    def _admit(self) -> None:
        """A request starts only if the pool has room for all of it, so none runs out."""
        while self.waiting and None in self.running:
            if sum(x.pages for x in (*self.running, self.waiting[0]) if x) > self._pages:
                return
            self.running[self.running.index(None)] = self.waiting.popleft()

    def _share_tokens(self) -> list[int]:
        """Each running request gets one token, and prompts share the rest."""
        spare, counts = self._step_tokens - len(self.running), []
        for request in self.running:
            more = min(len(request.pending) - 1, spare) if request else 0
            counts.append(more + 1 if request else 0)
            spare -= more
        return counts

    @torch.no_grad()
    def _forward(self, size: int) -> Tensor:
        """The token that follows each row's last one."""
        tokens, positions = self._inputs[:, None, :size]
        last = (self.boundaries[1:] - 1).clamp(min=0)
        found = self.model(
            tokens, position_ids=positions, use_cache=False, logits_to_keep=last, engine=self
        )
        return found.logits[0].argmax(1)

    def _capture(self, size: int) -> Callable[[], Tensor]:
        self._forward(size)  # compiles the kernels; every sequence is idle, so nothing is stored
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            following = self._forward(size)

        def replay() -> Tensor:
            graph.replay()
            return following

        return replay


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer prompts by continuous batching.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--quant", choices=["fp8", "int8", "int4"])
    arguments = parser.parse_args()
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    engine = Engine(model, quant=arguments.quant)
    for text in arguments.prompts:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        engine.add(Request(prompt, arguments.new_tokens))
    start, tokens = time.perf_counter(), 0
    for request in engine.run():
        print(tokenizer.decode(request.answer, skip_special_tokens=True), end="\n\n")
        tokens += len(request.answer)
    print(f"{tokens} new tokens in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
