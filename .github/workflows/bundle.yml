# NOT YET RUN: the project is not hosted on GitHub. actionlint accepts this file.
# Read NOTICES.md before you distribute a bundle.
name: Bundle

on: workflow_dispatch

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  bundle:
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-22.04 # A bundle needs a glibc as new as its builder's.
            pack: tar -C dist -czf packed/mpg-annotator-linux.tar.gz mpg-annotator
          - os: windows-2022
            pack: iscc packaging/bundle/windows.iss && mv dist/*-setup.exe packed
          - os: macos-15
            pack: ditto -c -k --keepParent "dist/MPG Annotator.app" packed/mpg-annotator-macos.zip
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/set-up
        with:
          python: "3.11"
          install: . pyinstaller
      - run: pyinstaller --noconfirm packaging/bundle/mpg.spec
      - run: dist/mpg-annotator/mpg doctor # It loads both pretrained models.
        if: runner.os == 'Linux' # The other runners may have no OpenGL 3.2.
      - run: dist/mpg-annotator/mpg demo --points 20000 --out build/demo
      - run: mkdir packed && ${{ matrix.pack }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: packed
