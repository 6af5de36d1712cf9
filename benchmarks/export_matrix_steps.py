"""The decoders of export_matrix.py as steps over a cache, which is heedful's or made for SDPA."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import heedful
from heedful.export import CacheBuffers


class HeedfulCache(nn.Module):
    def __init__(self, *sizes: int, **form: Any) -> None:
        super().__init__()
        self.state = CacheBuffers(heedful.KVCache(*sizes, **form))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float) -> Tensor:
        cache = self.state.cache
        cache.truncate(positions[:1])
        return heedful.cached_attention(q, cache, k, v, scale=scale)


class StaticCache(nn.Module):
    """As in transformers: SDPA is given every slot, and a mask that hides the unused ones."""

    def __init__(self, *sizes: int, **form: Any) -> None:
        super().__init__()
        for name in "kv":
            self.register_buffer(name, torch.zeros(sizes, **form), persistent=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float) -> Tensor:
        k, v = self.k.index_copy_(2, positions, k), self.v.index_copy_(2, positions, v)
        mask = torch.arange(k.shape[2], device=k.device) <= positions[:, None]
        return sdpa(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


CACHES = {"heedful": HeedfulCache, "sdpa": StaticCache}


def project(attention: nn.Module, x: Tensor, names: str) -> list[Tensor]:
    """Some of q, k and v, each as [batch, heads, tokens, dim]."""
    flat = (getattr(attention, f"{name}_proj")(x) for name in names)
    return [y.unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for y in flat]


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Step(nn.Module):
    """The logits after a token at a position. It forgets whatever came at later positions."""

    def __init__(self, decoder: Any, attention: str, kv_heads: int, capacity: int) -> None:
        super().__init__()
        self.stack, self.head = decoder.stack, decoder.head
        sizes = 1, kv_heads, capacity, self.stack.layers[0].self_attn.head_dim
        form = {"dtype": self.head.weight.dtype, "device": self.head.weight.device}
        self.caches = nn.ModuleList(CACHES[attention](*sizes, **form) for _ in self.stack.layers)


class WhisperStep(Step):
    def __init__(self, decoder: Any, attention: str) -> None:
        config = decoder.stack.config
        sizes = config.decoder_attention_heads, config.max_target_positions
        super().__init__(decoder, attention, *sizes)

    def forward(self, token: Tensor, position: Tensor, audio: Tensor) -> Tensor:
        x = self.stack.embed_tokens(token) + self.stack.embed_positions.weight[position]
        for layer, cache, heard in zip(self.stack.layers, self.caches, audio, strict=True):
            own, cross = layer.self_attn, layer.encoder_attn
            qkv = project(own, layer.self_attn_layer_norm(x), "qkv")
            x = x + own.out_proj(join_heads(cache(*qkv, position, own.scaling)))
            (q,) = project(cross, layer.encoder_attn_layer_norm(x), "q")
            x = x + cross.out_proj(join_heads(sdpa(q, *heard, scale=cross.scaling)))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.head(self.stack.layer_norm(x))


def cross_keys_and_values(decoder: Any, audio: Tensor) -> Tensor:
    pairs = (project(x.encoder_attn, audio, "kv") for x in decoder.stack.layers)
    return torch.stack([torch.stack(x) for x in pairs])


class VoxtralStep(Step):
    """Its caches start with the audio."""

    CAPACITY = 1024

    def __init__(self, decoder: Any, attention: str, audio: Tensor) -> None:
        kv_heads = decoder.stack.config.num_key_value_heads
        super().__init__(decoder, attention, kv_heads, self.CAPACITY)
        self.extend(audio, torch.arange(audio.shape[1], device=audio.device))

    def extend(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = self.stack.rotary_emb(x, positions[None])
        for layer, cache in zip(self.stack.layers, self.caches, strict=True):
            own = layer.self_attn
            q, k, v = project(own, layer.input_layernorm(x), "qkv")
            out = cache(*apply_rotary_pos_emb(q, k, *angles), v, positions, own.scaling)
            x = x + own.o_proj(join_heads(out))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        return self.head(self.stack.norm(self.extend(self.stack.embed_tokens(token), position)))
