name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Run `make gpu` on a self-hosted runner labelled gpu
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run # the Makefile's gates, in order

  gpu:
    if: inputs.gpu
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/installed-dev
      - run: make gpu PYTHON=.venv/bin/python ARGS="--seconds 3600 --force"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: results/gpu
