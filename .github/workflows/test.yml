name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  unix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        python: ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
        include:
          - { os: macos-latest, python: "3.11" }
          - { os: macos-latest, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test
      - name: Install, and make a call
        run: |
          make install PREFIX="$RUNNER_TEMP"
          "$RUNNER_TEMP/bin/mcpc" run "$RUNNER_TEMP/bin/mcpc serve ." run_command command=ls --text

  # Lint and the real servers, on the system that .ci/run is written for.
  debian:
    runs-on: ubuntu-latest
    container:
      image: node:22-bookworm
      options: --init --privileged  # the tests of sandboxes make namespaces
    timeout-minutes: 30
    steps:
      - run: apt-get update -qq && apt-get install -qq -y python3-venv
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
      - run: make test-install
      - run: make test-catalogs

  windows:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.9", "3.14"]
    runs-on: windows-latest
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - name: Install the test tools and the servers
        run: |
          python -m pip install -r tests/requirements.txt
          mkdir .interop
          cp tests/interop/package*.json .interop/
          cd .interop
          npm ci --ignore-scripts --no-audit --no-fund
      - run: python -m pytest -q tests/windows
