# Each runner needs a python3 whose torch is built for its accelerator.
# Set the variable PARITY_HISTORY to a folder or an fsspec URL, and the secrets that the store needs.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  parity:
    if: vars.PARITY_HISTORY != ''
    strategy:
      fail-fast: false
      matrix:
        include:
          - { label: cuda, device: cuda }
          - { label: rocm, device: cuda }
    runs-on: [self-hosted, "${{ matrix.label }}"]
    concurrency: nightly-${{ matrix.label }}
    timeout-minutes: 600
    steps:
      - uses: actions/checkout@v4
      - run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install ".[s3]"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: shardparity doctor --device ${{ matrix.device }}
      - env:
          HISTORY: ${{ vars.PARITY_HISTORY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: >
          shardparity nightly --history "$HISTORY" --keep 60 --strict
          --device ${{ matrix.device }} --hardware ${{ matrix.label }}
          --report reports/report.html --report reports/summary.md
      - if: ${{ !cancelled() }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nightly-${{ matrix.label }}
          path: reports/
