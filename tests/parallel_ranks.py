"""What each rank of `test_parallel.py` runs. Without a mesh, a program runs in one process."""

import datetime
import os
import sys
import traceback

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import heedful

# With this PyTorch takes its math kernel. Its fused kernel for the CPU has no rule for DTensor.
V_DIM = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, n) for n in (32, 16, 16, 32))

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(out.transpose(1, 2).flatten(2))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x.clone()


def step(model, x):
    out = model(x)
    out.square().sum().backward()
    return [whole(x) for x in (out.detach(), *(x.grad for x in model.parameters()))]


def split_heads(model, mesh, local=False):
    plan = {x: ColwiseParallel(use_local_output=local) for x in "qkv"} | {"out": RowwiseParallel()}
    return model if mesh is None else parallelize_module(model, mesh["heads"], plan)


def tensor_parallel(mesh, local=False, compiled=False):
    model = split_heads(Block(), mesh, local)
    if compiled and mesh is not None:
        model.compile(backend="aot_eager", fullgraph=True)
    return step(model, torch.randn(2, 12, 32))


def fsdp2(mesh, also_heads=False):
    model, x = split_heads(Block(), mesh if also_heads else None), torch.randn(2, 12, 32)
    if mesh is None:
        return [gradient / 2 for gradient in step(model, x)[1:]]
    own = x.chunk(2)[mesh["items"].get_local_rank()]
    return step(fully_shard(model, mesh=mesh["items"]), own)[1:]


def placed(mesh, placements, mask=None, heads=(4, 2), attend=F.scaled_dot_product_attention):
    def place(x, placements):
        return x if mesh is None else distribute_tensor(x, mesh, placements)

    shapes = (2, heads[0], 12, 8), (2, heads[1], 12, 8), (2, heads[1], 12, V_DIM)
    inputs = [place(torch.randn(x), placements).requires_grad_() for x in shapes]
    masks = [] if mask is None else [place(torch.randn(mask[0]), mask[1])]
    out = attend(*inputs, *masks, enable_gqa=heads[0] != heads[1])
    whole(out).square().sum().backward()
    return [whole(x) for x in (out.detach(), *(x.grad for x in inputs))]


def pytorchs_context_parallel(mesh):
    q, k, v = (torch.randn(1, 2, 16, x) for x in (8, 8, V_DIM))
    with context_parallel(mesh, buffers=[q, k, v], buffer_seq_dims=[2, 2, 2]):
        return [F.scaled_dot_product_attention(q, k, v).clone()]


BOTH, NEITHER = (Shard(0), Shard(1)), (Replicate(), Replicate())
OURS = {
    "tensor parallel": tensor_parallel,
    "tensor parallel, local": lambda x: tensor_parallel(x, local=True),
    "tensor parallel, compiled": lambda x: tensor_parallel(x, compiled=True),
    "FSDP2": fsdp2,
    "FSDP2 and tensor parallel": lambda x: fsdp2(x, also_heads=True),
    "batch and heads": lambda x: placed(x, BOTH),
    "heads twice": lambda x: placed(x, (Shard(1), Shard(1)), heads=(8, 4)),
    "replicated": lambda x: placed(x, NEITHER),
    "sharded mask": lambda x: placed(x, BOTH, ((2, 1, 12, 12), (Shard(0), Replicate()))),
    "shared mask": lambda x: placed(x, BOTH, ((12, 12), NEITHER)),
    "drop-in": lambda x: placed(x, BOTH, attend=heedful.scaled_dot_product_attention),
}
# These take a mesh of one dimension. Each has words from the reason that we leave it.
PYTORCHS = {
    "uneven heads": (lambda x: placed(x, [Shard(1)], heads=(3, 3)), "unevenly"),
    "split groups": (lambda x: placed(x, [Shard(1)], heads=(6, 3)), "unevenly"),
    "whole mask": (lambda x: placed(x, [Shard(0)], ((2, 1, 12, 12), [Replicate()])), "mask"),
    "context parallel": (pytorchs_context_parallel, "not by batch or heads"),
}


def outcome(program, mesh):
    """Or the error, where PyTorch cannot run the program on a CPU."""
    torch.manual_seed(0)
    try:
        return program(mesh)
    except Exception as error:
        return traceback.format_exception_only(error)[0]


def watched(program, mesh):
    with heedful.patch_sdpa(), heedful.watch() as seen:
        return outcome(program, mesh), len(seen.served), [x.by for x in seen.missed]


def main(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=120)
    )
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("items", "heads"))
    results = {name: watched(program, mesh) for name, program in OURS.items()}
    for name, (program, _) in PYTORCHS.items():
        results[name] = *watched(program, mesh["heads"]), outcome(program, mesh["heads"])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
