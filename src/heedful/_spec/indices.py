"""What the entries of `indices` name.

A key that is named twice counts twice, as it would if the keys were gathered. An entry that names
no key of its sequence, and is not -1, makes its query's row NaN.
"""

from torch import Tensor


def are_wrong(indices: Tensor, index_block: int, k_len: int | Tensor) -> Tensor:
    return (indices < -1) | (indices >= -(-k_len // index_block))


def check_chosen(
    indices: Tensor, index_block: int, k_len: int | Tensor, is_real: bool | Tensor = True
) -> None:
    """The last two broadcast to `indices`. This reads them all, so on a GPU it waits."""
    for place in (are_wrong(indices, index_block, k_len) & is_real).nonzero()[:1].tolist():
        keys = k_len if isinstance(k_len, int) else int(k_len.expand_as(indices)[*place])
        named = "a key" if index_block == 1 else f"a block of {index_block}"
        raise ValueError(
            f"indices: expected -1 or {named} among the sequence's {keys:,} keys, "
            f"found {int(indices[*place])} at {place}"
        )
