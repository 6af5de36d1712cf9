"""What a `with` block changes for the calls inside it, and for their recomputation."""
