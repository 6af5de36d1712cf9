"""Continuous batching over a paged cache. On a GPU the decode step is one CUDA graph."""

import functools
import time

import torch
from torch import Tensor, nn

import heedful

VOCABULARY, HEADS, KV_HEADS, DIM, CAPACITY = 1000, 8, 2, 64, 256


class Model(nn.Module):
    """One attention layer with random weights. A real model has a cache for each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Embedding(VOCABULARY, (HEADS + 2 * KV_HEADS) * DIM)
        self.logits = nn.Linear(HEADS * DIM, VOCABULARY)

    def forward(self, tokens: Tensor, counts: Tensor, cache: heedful.KVCache) -> Tensor:
        """The token after each of `[rows, n]`. Only a row's first `counts` are real."""
        heads = self.qkv(tokens).unflatten(2, (-1, DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        out = heedful.cached_attention(q, cache, k, v, counts=counts)
        return self.logits(out.transpose(1, 2).flatten(2)).argmax(2)


@torch.no_grad()
def serve(model: Model, requests: list[tuple[list[int], int]], rows: int) -> list[list[int]]:
    """Each request is a prompt, and how many tokens to add to it."""
    device, dtype = model.qkv.weight.device, model.qkv.weight.dtype
    cache = heedful.KVCache(rows, KV_HEADS, CAPACITY, DIM, dtype=dtype, device=device, page_size=16)
    last = torch.zeros(rows, 1, dtype=torch.long, device=device)
    active = torch.zeros(rows, dtype=torch.long, device=device)

    def decode() -> None:
        last.copy_(model(last, active, cache))

    step = decode
    if device.type == "cuda":
        decode()  # compiles the kernels; no row is active, so nothing is stored
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decode()
        step = graph.replay

    answers: list[list[int]] = [[] for _ in requests]
    waiting, running = list(range(len(requests))), {}
    as_tensor = functools.partial(torch.tensor, device=device)
    while waiting or running:
        for row in range(rows):
            if waiting and row not in running:
                running[row] = waiting.pop(0)
                prompt = requests[running[row]][0]
                counts = as_tensor([len(prompt) * (other == row) for other in range(rows)])
                last[row] = model(as_tensor([prompt] * rows), counts, cache)[row, -1]
                active[row] = 1
        if cache.overflowed.any():  # a graph cannot raise
            raise heedful.CacheFullError(f"a request is longer than {CAPACITY} tokens")
        tokens = last.flatten().tolist()
        for row, request in list(running.items()):
            answers[request].append(tokens[row])
            if len(answers[request]) >= requests[request][1]:
                del running[row]
                active[row] = 0
                cache.reset(row)  # its pages go back to the pool
        step()
    return answers


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model().to("cuda", torch.float16) if torch.cuda.is_available() else Model()
    sizes = torch.randint(1, CAPACITY // 2, (24, 2)).tolist()
    requests = [(torch.randint(VOCABULARY, (length,)).tolist(), new) for length, new in sizes]
    start = time.perf_counter()
    tokens = sum(map(len, serve(model, requests, rows=8)))
    print(f"{len(requests)} requests, {tokens} new tokens, {time.perf_counter() - start:.1f} s")
