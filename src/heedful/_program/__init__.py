"""Whole programs: standing in for PyTorch's attention, and watching what happens."""
