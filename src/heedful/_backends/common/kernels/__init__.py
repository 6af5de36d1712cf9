"""The parts of attention that every kernel shares, callable from both Triton and Gluon.

Helpers take named records: the host's from `common.records`, and those that kernels build with
`_runtime.records`. They are imported by bare name, since Inductor drops module attributes when it
copies a kernel's source. An option that a call does not use is None, so its code is not compiled.
"""
