name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"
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

  thorough:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-thorough
      - run: make test-triton-3.6.0 test-triton-3.9.0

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
