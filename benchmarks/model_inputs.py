"""Inputs that a model of transformers may take, from its signature and its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

Inputs = dict[str, Any]
TOKENS = torch.randint(5, 99, (2, 12), generator=torch.Generator().manual_seed(0))
GRID = torch.tensor([[1, 4, 4], [1, 2, 6]])  # of two images' patches, 28 in all


def setting(model: PreTrainedModel, names: str, default: Any) -> Any:
    parts = (getattr(model.config, f"{x}_config", None) for x in ("vision", "audio", "encoder"))
    found = (getattr(x, name, None) for x in (*parts, model.config) for name in names.split())
    return next((x for x in found if x), default)


def media_shapes(model: PreTrainedModel) -> dict[str, list[tuple[int, ...]]]:
    side, channels = setting(model, "image_size", 64), setting(model, "num_channels", 3)
    image = (side, side) if isinstance(side, int) else tuple(side)
    frames, bins = setting(model, "num_frames", 2), setting(model, "num_mel_bins feature_size", 80)
    steps, width = 2 * setting(model, "max_source_positions", 32), setting(model, "hidden_size", 64)
    patch = x if isinstance(x := setting(model, "patch_size", 16), int) else 16
    flat = channels * patch**2
    patches = [(28, flat), (28, 2 * flat), (28, channels, patch, patch), (2, 36, flat)]
    history = setting(model, "context_length", 32) + max(setting(model, "lags_sequence", [0]))
    return {
        "pixel_values": [
            (2, channels, *image), (1, frames, channels, *image), (2, 1, channels, *image),
            (2, channels, 224, 224), *patches,
        ],
        "pixel_values_videos": [(1, frames, channels, *image)],
        "input_features": [
            (2, 64, bins), (2, bins, steps), (2, 64, 160), (2, 64, 128), (2, 64, 4 * bins),
            (2, 1, 64, bins), (2, bins, 100),
        ],
        "input_values": [
            (2, 4000), (2, 1, 4000), (2, setting(model, "max_length", 8), bins), (2, 12, width)
        ],
        "hidden_states": patches,
        "flattened_patches": [(2, 12, 2 + flat)],
        "query_embeds": [(2, 12, width)],
        "latents": [(2, width, 12)],
        "past_values": [(2, history, 1), (2, history)],
    }  # fmt: skip


def noise(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    x = torch.randn(shape)
    return x.abs() if name == "flattened_patches" else x  # each begins with its row and column


def companions(model: PreTrainedModel, inputs: Inputs) -> Inputs:
    """What may have to come with these inputs."""
    medium = next((x for x in inputs.values() if x.is_floating_point()), TOKENS)
    places, bins = torch.arange(36), setting(model, "num_mel_bins", 80)
    frames = medium.shape[-1 if medium.shape[1] == bins else 1]
    return {
        "grid_thw": GRID,
        "image_grid_thw": GRID,
        "merge_sizes": torch.tensor([2, 2]),
        "spatial_shapes": torch.tensor([[6, 6], [4, 5]]),
        "pixel_attention_mask": (places < torch.tensor([[36], [20]])).long(),
        "pixel_position_ids": torch.stack([places % 6, places // 6], 1).expand(2, -1, -1),
        "task_inputs": torch.ones(2, setting(model, "task_seq_len", 1), dtype=torch.long),
        "bbox": TOKENS[..., None] + torch.arange(4),
        "qformer_input_ids": TOKENS[: len(medium)],
        "input_features_mask": torch.ones(len(medium), frames, dtype=torch.long),
        "encoder_hidden_states": torch.randn(2, 7, setting(model, "encoder_hidden_size", 64)),
        "image_embeds_position_mask": torch.arange(12).expand(2, -1) < 4,
        "image_attention_mask": torch.ones(2, 12, 1, dtype=torch.long),
        "decoder_input_values": torch.randn(2, 5, setting(model, "hidden_size", 64)),
        "past_observed_mask": torch.ones_like(medium),
        "past_time_features": torch.randn(*medium.shape[:2], 1),
        "past_values_padding": torch.zeros_like(medium),
        "freq": torch.zeros(2, 1, dtype=torch.long),
    }


def candidates(model: PreTrainedModel) -> Iterator[Inputs]:
    """The fullest first, and with companions only if none will do without."""
    takes, shapes = inspect.signature(model.forward).parameters, media_shapes(model)
    media = [{x: noise(x, shape)} for x in shapes if x in takes for shape in shapes[x]]
    text = [{"input_ids": TOKENS}] if "input_ids" in takes else []
    decoder = {"decoder_input_ids": TOKENS[:, :5]} if "decoder_input_ids" in takes else {}
    both = [x | y for x in text for y in media]
    plain = [x | decoder for x in (*both[:1], *text, *media, *both[1:])]
    yield from plain
    for inputs in plain:
        if more := {x: y for x, y in companions(model, inputs).items() if x in takes}:
            yield inputs | more
