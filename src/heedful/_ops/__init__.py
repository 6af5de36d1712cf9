"""The `torch.library` operators and autograd."""
