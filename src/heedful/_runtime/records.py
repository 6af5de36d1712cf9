"""Compile-time records for kernels whose source is copied without the host's classes."""

import triton


@triton.constexpr_function
def record(**fields):
    import dataclasses  # here, since only this function's text is copied

    return dataclasses.make_dataclass("Record", fields, frozen=True)(**fields)
