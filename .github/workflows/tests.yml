name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  make:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, make ${{ matrix.targets }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11", targets: demo test}
          - {os: ubuntu-latest, python: "3.11", targets: test-oldest}
          - {os: ubuntu-latest, python: "3.11", targets: docs ship}
          - {os: ubuntu-latest, python: "3.13", targets: test-core}
          - {os: macos-latest, python: "3.12", targets: demo test-portable ship}
          - {os: windows-latest, python: "3.12", targets: demo test-portable}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      # On Linux, torch comes with several GB of CUDA libraries.
      - if: runner.os == 'Linux'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make PYTHON=python ${{ matrix.targets }}
