"""The folder that `heedful run` puts on PYTHONPATH."""
