"""What a call means: its options, their validation, and the float64 reference."""
