"""What `heedful.export` is made of."""
