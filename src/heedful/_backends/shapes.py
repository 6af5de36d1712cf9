"""Integer arithmetic on shapes. Triton's own helpers cost microseconds a call."""


def cdiv(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two_from(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def axis_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int]:
    """Strides by (batch, head, token), with 0 for an axis that is absent or has one entry."""
    live = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return (0, live[1], live[0]) if len(shape) == 3 else (live[0], live[1], live[2])
