"""What the layers share: their originals put tokens before heads."""

from torch import Tensor

from heedful._spec.options import tensor


def heads_first(name: str, given: Tensor | None) -> Tensor:
    if (x := tensor(name, given)).dim() != 4:
        raise ValueError(
            f"{name}: expected [batch, tokens, heads, dim], found shape {list(x.shape)}"
        )
    return x.transpose(1, 2)


def tokens_first(out: Tensor) -> Tensor:
    return out.transpose(1, 2).contiguous()


def check_alike(name: str, v: Tensor, k: Tensor) -> None:
    if v.shape[:3] != k.shape[:3] or v.dtype != k.dtype or v.device != k.device:
        raise ValueError(
            f"{name}: expected the keys' dtype, device and first three sizes, "
            f"found {v.dtype}, {v.device} and shape {list(v.transpose(1, 2).shape)}"
        )
