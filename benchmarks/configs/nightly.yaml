# Every mod, on Llama's heads and on equal ones.
dtype: bfloat16
b: [2]
nh: ["32,8", "16,16"]
s: [1024, 4096, 8192]
d: [128]
mods: [noop, causal, rel, head_bias, alibi, sliding_window, document_mask, prefix_lm, softcap]
backend: [cudnn, flash]
