# Seconds on a CPU. Run it with --provider heedful --provider sdpa to leave FlexAttention out.
dtype: float32
b: [1]
nh: ["4,2"]
s: [128, 256]
d: [64]
mods: [noop, causal]
backend: [sdpa]
