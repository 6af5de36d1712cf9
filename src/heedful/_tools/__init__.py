"""The commands, and what they run: the benchmark, its results, the checks and the tuner."""
