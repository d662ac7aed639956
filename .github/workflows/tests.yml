name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Build and install the wheel
        run: |
          pip wheel --no-deps --wheel-dir dist .
          wheels=(dist/*.whl)
          pip install "${wheels[0]}[test]"
      - name: Test it
        run: pytest
        env:
          PYTHONSAFEPATH: "1" # or child processes would import the checkout in its place
