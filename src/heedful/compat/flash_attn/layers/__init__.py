"""The layers of flash-attn that belong to attention."""
