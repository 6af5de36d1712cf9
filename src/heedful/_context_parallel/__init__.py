"""The workings of `heedful.distributed`."""
