"""The parts of attention that every kernel shares, callable from both Triton and Gluon.

Helpers take plain tuples and unpack them by position, and are imported by bare name: Inductor
drops named tuples and module attributes when it regenerates a kernel's source. An option that
a call does not use arrives as None, so its code is not compiled.
"""
