# The quick tests, and a light install on Python 3.15, on each system. Then the README's install on 3.15.
# Tests that need the reference data or a tool that the runner lacks are skipped; .ci/run runs those.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      LOOKONCE_TEST_LIGHT: ${{ github.workspace }}/.venv/light
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        id: latest-python
        with:
          python-version: "3.15"
          update-environment: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Prepare Linux
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends libgl1 libglib2.0-0
      - name: Install
        run: python -m pip install --no-cache-dir -e ".[all,dev]" # torch is too large to keep twice
      - name: Lint
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy
      - name: Make a light install
        run: |
          '${{ steps.latest-python.outputs.python-path }}' -m venv .venv/light
          .venv/light/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}/python -m utils.install_light track web val ray
      - name: Test
        run: python -m pytest -n auto --dist worksteal -m "not slow"
        env:
          PYTHONUTF8: "1" # the tests read and write text without naming an encoding

  readme:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - name: Install
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends libgl1 libglib2.0-0
          python -m pip install --no-cache-dir ".[all]"
      - name: Detect objects in the sample images
        run: lookonce --source data/images --save-txt && grep -q '^0 ' runs/detect/exp/labels/astronaut.txt
