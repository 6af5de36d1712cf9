"""The back ends. `base.py` says what each one provides."""
