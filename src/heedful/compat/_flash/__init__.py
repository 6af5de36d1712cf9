"""What the layers for flash-attn 2 and 3 share."""
