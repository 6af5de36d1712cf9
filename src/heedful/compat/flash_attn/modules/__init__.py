"""The modules of flash-attn that hold no weights."""
