"""Functions with SDPA's signature and one fault each, for `heedful check` to find."""

import itertools
import os
import signal
import time

import torch

from heedful._spec.reference import reference


def sound(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if torch.is_tensor(scale):
        q, scale = q * scale, 1.0
    if dropout_p and torch.compiler.is_compiling():  # PyTorch's could be drawn again
        return torch.compiler.disable(sound)(q, k, v, attn_mask, dropout_p, is_causal, scale)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def plain_softmax(q, k, v, attn_mask):
    bias = attn_mask.to(q.dtype).log() if attn_mask.dtype == torch.bool else attn_mask
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


def mask_as_length(q, k, v, attn_mask):
    if attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.sort(descending=True).values
    return sound(q, k, v, attn_mask)


def bottom_right(q, k, v, is_causal):
    return reference(q, k, v, causal=is_causal)[0].to(q.dtype)


def finite_first_maximum(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True).clamp(min=-1e4)).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30) @ v


def hides_nan(*tensors, **options):
    return sound(*tensors, **options).nan_to_num()


def ten_bit_inputs(*tensors, **options):
    return sound(*(x.half().to(x.dtype) for x in tensors), **options)


def ignores_scale(*tensors, scale=None, **options):
    return sound(*tensors, **options)


def causal_backward(q, k, v, **options):
    causal = sound(q, k, v, is_causal=True, enable_gqa=True)
    return sound(q, k, v, **options).detach() + (causal - causal.detach())


def assumes_contiguous_values(q, k, v, **options):
    strides = torch.empty(v.shape).stride() if 0 not in v.stride() else v.stride()
    return sound(q, k, v.as_strided(v.shape, strides), **options)


def reads_whole_tiles(q, k, v, **options):
    """Gives the values after the last a weight of zero."""
    tile = v.as_strided((*v.shape[:2], 64, v.shape[3]), v.stride()) if v.shape[2] == 45 else v
    return sound(q, k, v, **options) + 0 * tile.sum(2, keepdim=True)


def rows_padded_to_fours(q, k, v, **options):
    out = sound(q, k, v, **options)
    padded = torch.nn.functional.pad(out, (0, -out.shape[-1] % 4))
    return padded.flatten()[: out.numel()].view(out.shape)


def divides_by_the_length(q, k, v, **options):
    return sound(q, k, v, **options) * (k.shape[2] / k.shape[2])


def grid_of_65535(q, k, v, **options):
    out = sound(q, k, v, **options)
    out[65535:], out[:, 65535:] = 0, 0
    return out


_calls = itertools.count()


def varies(q, k, v, **options):
    order = torch.arange(q.shape[-1], device=q.device).roll(next(_calls))
    return sound(q[..., order], k[..., order], v, **options)


def wrong_when_compiled(q, k, v, attn_mask):
    return q.clone() if torch.compiler.is_compiling() else sound(q, k, v, attn_mask)


_streams = {}


def on_a_stream_of_its_own(q, k, v):
    if q.device not in _streams:
        _streams[q.device] = torch.cuda.Stream(q.device)
    if torch.cuda.is_current_stream_capturing():
        return torch.zeros_like(q)  # the work would escape the graph
    with torch.cuda.stream(_streams[q.device]):
        return sound(q, k, v)


BY_KIND = {
    "empty rows": plain_softmax,
    "masks": mask_as_length,
    "causal": bottom_right,
    "extremes": finite_first_maximum,
    "NaN": hides_nan,
    "precision": ten_bit_inputs,
    "options": ignores_scale,
    "gradients": causal_backward,
    "layouts": assumes_contiguous_values,
    "neighbours": reads_whole_tiles,
    "shapes": rows_padded_to_fours,
    "empty inputs": divides_by_the_length,
    "large": grid_of_65535,
    "repeats": varies,
    "compiled": wrong_when_compiled,
    "streams": on_a_stream_of_its_own,
}


def unruly(q, k, v, **options):
    """Something else on each case of the kind `options`, but the last."""
    if options.get("scale") == 0.4:
        os.kill(os.getpid(), signal.SIGKILL)
    if options.get("scale") == 0:
        time.sleep(600)
    if options.get("scale") == -0.1:
        raise OSError("\x1b[2J[bold]\rone\ntwo")
    if options.get("enable_gqa"):
        print("noise")
        raise NotImplementedError("no \x1b[31mgroups")
    return sound(q, k, v, **options)
