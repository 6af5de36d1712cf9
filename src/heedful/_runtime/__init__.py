"""Compiling, tuning and launching kernels."""
