name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # With "=", so that pytest does not take the paths for tests.
  REPORTS: --junitxml=reports/pytest.xml --opcheck-junit=reports/opcheck.xml --opcheck-html=reports/opcheck.html

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        environment: [lint, types, docs, torch-oldest, torch-newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install tox
      - run: tox run -e ${{ matrix.environment }} -- $REPORTS
      - if: ${{ !cancelled() && startsWith(matrix.environment, 'torch') }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.environment }}
          path: |
            reports/
            .opcheck/
          include-hidden-files: true

  gpu:
    # A fork's code must not run on our own machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install tox
      - run: tox run -e gpu -- $REPORTS
      - name: Search further, with a new seed
        if: github.event_name == 'schedule'
        run: >-
          tox run -e gpu -- tests/test_built_in_specs.py
          --opcheck-device=cuda --opcheck-effort=nightly --opcheck-seed=${{ github.run_number }}
          --opcheck-html=reports/nightly.html
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu
          path: |
            reports/
            .opcheck/
          include-hidden-files: true
