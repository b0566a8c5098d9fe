name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # The environments take about 15 GB of disk. To use a larger runner, name it in the variable CI_RUNNER.
    runs-on: ${{ vars.CI_RUNNER || 'ubuntu-latest' }}
    # Transformer Engine's bindings are compiled with the CUDA toolkit. No GPU is needed.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install --yes git make g++ python3-dev python3-venv
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The tests run the released commits.
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
