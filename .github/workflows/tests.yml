name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers
      - run: .ci/run

  platforms:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13", "3.14"]
        # The oldest torch, and whichever is newest. Triton 3.6's interpreter needs an older NumPy.
        pins: ["torch==2.11.* numpy<2.4", "torch"]
    env:
      PINS: ${{ matrix.pins }}
      HEEDFUL_TEST_REQUIRE: torch,triton,vulkan,transformers
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers
      - run: xargs pip install '.[bench,examples,vulkan]' pytest pytest-xdist <<<"$PINS"
      - run: make test integration BIN="$(dirname "$(command -v pytest)")" --old-file .venv/installed-dev
