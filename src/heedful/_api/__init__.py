"""The public functions and `KVCache`."""
