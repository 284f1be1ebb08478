name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: Linux x86-64
            runner: ubuntu-24.04
            torch-index: https://download.pytorch.org/whl/cpu
          - system: Linux ARM
            runner: ubuntu-24.04-arm
            torch-index: https://download.pytorch.org/whl/cpu
          - system: macOS arm64
            runner: macos-15
            torch-index: ""
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test
        env:
          TORCH_INDEX: ${{ matrix.torch-index }}
