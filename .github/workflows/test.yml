# The linters, and the tests that need neither outside data nor Docker. `.ci/run` runs the rest too.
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
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.15-bookworm
      options: --init # Reaps the orphans of processes that the tests kill.
    defaults:
      run:
        shell: bash
    env:
      WARDSTAR_TEST_WITHOUT_DATA: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tests/releases runs the code of an earlier release.
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install
        run: |
          git config --system --add safe.directory '*'
          .ci/install
          echo "$PWD/.tools/bin" >> "$GITHUB_PATH"
          echo "NODE_PATH=$PWD/.tools/oidc/node_modules" >> "$GITHUB_ENV"
      - name: Lint
        run: .venv/bin/pre-commit run --all-files --show-diff-on-failure
      - name: Test
        run: .venv/bin/pytest --cov --cov-report=term --cov-report=html
      - uses: actions/upload-artifact@v4
        with:
          name: coverage
          path: htmlcov
