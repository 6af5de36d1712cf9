"""Tiny diffusers models with their inputs, and the ranks of their context parallelism."""

import copy
import datetime
import os

import diffusers
import torch
import torch.distributed as dist
from torch import randn
from torch.distributed.device_mesh import init_device_mesh

from heedful.integrations.diffusers import use


def padding(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), norm_num_groups=4, layers_per_block=1, cross_attention_dim=12,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    inputs = {"sample": randn(2, 4, 8, 8), "timestep": 5, "encoder_hidden_states": randn(2, 7, 12)}
    return model, inputs | {"encoder_attention_mask": padding(7, 3)}


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, {"sample": randn(2, 3, 6, 6)}


def video_vae():
    model = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 2], num_res_blocks=1)
    return model, {"sample": randn(1, 3, 5, 16, 16)}


def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=12, caption_projection_dim=32, pooled_projection_dim=8, out_channels=4,
    )  # fmt: skip
    inputs = {"hidden_states": randn(2, 4, 8, 8), "encoder_hidden_states": randn(2, 7, 12)}
    return model, inputs | {"pooled_projections": randn(2, 8), "timestep": torch.ones(2)}


def flux(text=8):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=12, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    inputs = {"hidden_states": randn(2, 16, 4), "encoder_hidden_states": randn(2, text, 12)}
    inputs |= {"img_ids": randn(16, 3), "txt_ids": randn(text, 3)}
    return model, inputs | {"pooled_projections": randn(2, 8), "timestep": torch.ones(2)}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=12, axes_dims_rope=(8, 4, 4),
    )  # fmt: skip
    inputs = {"hidden_states": randn(2, 16, 16), "encoder_hidden_states": randn(2, 8, 12)}
    inputs |= {"encoder_hidden_states_mask": padding(8, 3), "img_shapes": [(1, 4, 4)] * 2}
    return model, inputs | {"timestep": torch.ones(2)}


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=64, in_channels=4, out_channels=4, text_dim=12,
        freq_dim=16, ffn_dim=32, num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    inputs = {"hidden_states": randn(1, 4, 2, 8, 8), "encoder_hidden_states": randn(1, 8, 12)}
    return model, inputs | {"timestep": torch.ones(1)}


def hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=16, num_layers=1,
        num_single_layers=1, num_refiner_layers=1, text_embed_dim=12, pooled_projection_dim=8,
        guidance_embeds=False, rope_axes_dim=(4, 4, 8),
    )  # fmt: skip
    inputs = {"hidden_states": randn(2, 4, 2, 4, 4), "encoder_hidden_states": randn(2, 7, 12)}
    inputs |= {"encoder_attention_mask": padding(7, 3), "pooled_projections": randn(2, 8)}
    return model, inputs | {"timestep": torch.ones(2)}


def without_pytorchs_attention():
    """Any call that reaches it raises."""
    return torch.nn.attention.sdpa_kernel([])


def differentiate(model, inputs):
    out = model(**inputs, return_dict=False)[0]
    weights = [x for name, x in model.named_parameters() if "to_k.weight" in name or "qkv" in name]
    return out, torch.autograd.grad(out.square().mean() * 100, weights)


def run_rank(rank, size, folder, configs):
    """Each rank checks its model against the same one with PyTorch's attention and no ranks."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    dist.init_process_group(
        "cpu:gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), size, rank
    )
    for config in configs:
        parallel = diffusers.ContextParallelConfig(**config)
        parallel.mesh = init_device_mesh(
            "cpu", parallel.mesh_shape, mesh_dim_names=parallel.mesh_dim_names
        )
        is_uneven = any("anything" in name for name in config)
        for build in [lambda: flux(text=7)] if is_uneven else [flux, qwen_image, wan]:
            torch.manual_seed(0)
            whole, inputs = build()
            model = copy.deepcopy(whole)
            model.enable_parallelism(config=parallel)
            use(model)
            expected, true_gradients = differentiate(whole, inputs)
            with without_pytorchs_attention():
                if is_uneven:
                    with torch.no_grad():
                        found = model(**inputs, return_dict=False)[0]
                else:
                    found, shares = differentiate(model, inputs)
                    for share in shares:
                        dist.all_reduce(share)
                    torch.testing.assert_close(shares, true_gradients, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(found, expected)
    dist.destroy_process_group()
