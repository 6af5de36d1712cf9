"""What the `hopper` and `triton` back ends share: planners here, and device code in `kernels`."""
