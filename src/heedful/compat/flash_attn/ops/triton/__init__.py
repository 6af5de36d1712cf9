"""Named for the language that flash-attn writes them in. These run on every device."""
