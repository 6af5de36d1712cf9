"""Benchmark results: their files, and what can be told from them. Nothing here runs a case."""
