"""Users' score and mask functions: run on symbols (`tape`), and lowered to a `program`."""
