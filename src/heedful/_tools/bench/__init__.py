"""The benchmark: suites of cases, the contenders, and how they are checked and timed."""
