"""The package by which libraries detect FlashAttention-3."""

__version__ = "3.0.0"
