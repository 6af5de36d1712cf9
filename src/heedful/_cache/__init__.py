"""How a cache stores its tokens."""
