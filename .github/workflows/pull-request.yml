name: pull request

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox -e lint,tests -- -n 2
      - run: tox -e tests -- -n 2 -m slow

  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        environment: [quick, transformers-5.17, oldest]
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }} -- --parity-shard ${{ matrix.shard }}/2 --parity-out=reports/${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.environment }}-shard-${{ matrix.shard }}
          path: reports/*.json

  summary:
    needs: parity
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        environment: [quick, transformers-5.17, oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt .
      - uses: actions/download-artifact@v4
        with:
          pattern: ${{ matrix.environment }}-shard-*
          path: shards
          merge-multiple: true
      - run: shardparity merge shards/*.json --out run.json
      - if: ${{ !cancelled() }}
        run: |
          shardparity report run.json --out summary.md
          cat summary.md >> "$GITHUB_STEP_SUMMARY"
