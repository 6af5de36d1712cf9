"""Finding better configs by measuring them. docs/tuning.md is the manual.

The search knows no kernel. A planner gives `_runtime/choosing.py` a `Space`: its heuristic's
configs, each knob's values, and the rules for combining them. The search records a program's
operators, and plans them again to learn their spaces and launches. Other processes compile the
candidates into Triton's cache on disk. One process holds the GPU and measures, so that it can be
replaced when a candidate breaks it.

1. The first candidates are the default's neighbours, smaller configs, and a few for the vendor.
   Any that does not fit, or spills many more registers than the default, is dropped.
2. Each runs once into memory filled with NaN, and is compared with the `torch` back end in a wider
   dtype. It may have twice the default's error, plus the rounding floor. A wrong result, a crash
   or a hang drops only that candidate.
3. Each is timed in a CUDA graph of that kernel alone. Decoding rotates through copies of the
   cache, so that it misses L2 as in a model.
4. The quickest races the default and the best so far; see `descent`.
5. The winner's neighbours, which differ by one step in one knob, are the next candidates.
"""
