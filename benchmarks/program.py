"""What `enable()` and `watch()` cost: for one tiny call, and for a step of a small decoder.

On the CPU it counts the process's time, so use OMP_NUM_THREADS=1. The variants take turns.
"""

import argparse
import contextlib
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import heedful


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(out.transpose(1, 2).flatten(2))
        return x + self.mlp(F.layer_norm(x, x.shape[-1:]))


def after_a_watch():
    with heedful.watch():
        pass
    return contextlib.nullcontext()


VARIANTS = {
    "PyTorch": [],
    "enable": [heedful.patch_sdpa],
    "enable, after a watch": [heedful.patch_sdpa, after_a_watch],
    "enable and watch": [heedful.patch_sdpa, heedful.watch],
}


def measure(run, blocks, repeats, device):
    clock = time.process_time if device == "cpu" else time.perf_counter
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block())
        for _ in range(3):
            run()
        wait()
        start = clock()
        for _ in range(repeats):
            run()
        wait()
        return (clock() - start) / repeats


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = nn.Sequential(*(Layer(256) for _ in range(4))).to(device, dtype)
    q, token, prompt = (
        torch.randn(x).to(device, dtype) for x in ((1, 2, 4, 64), (1, 1, 256), (1, 128, 256))
    )
    cases = {
        "one tiny call": (lambda: F.scaled_dot_product_attention(q, q, q), 200),
        "4 layers of 256, 1 token": (lambda: model(token), 64),
        "4 layers of 256, 128 tokens": (lambda: model(prompt), 4),
    }
    for title, (run, repeats) in cases.items():
        times = [
            [measure(run, x, repeats, device) for x in VARIANTS.values()] for _ in range(rounds)
        ]
        print(title)
        for name, column in zip(VARIANTS, zip(*times, strict=True), strict=True):
            ratio = statistics.median(x / row[1] for x, row in zip(column, times, strict=True))
            print(f"  {name:24}{statistics.median(column) * 1e6:9.1f} us  {ratio:.3f} of enable")


if __name__ == "__main__":
    main()
