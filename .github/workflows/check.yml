# NOT YET RUN: the project is not hosted on GitHub. actionlint accepts this file.
name: Check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/set-up
        with:
          python: ${{ matrix.python }}
          install: --editable .[dev]
      - if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports && pytest
      - if: runner.os != 'Linux'
        run: pytest --ignore tests/window # These runners may have no OpenGL 3.2.
