"""The operations of flash-attn that belong to attention."""
