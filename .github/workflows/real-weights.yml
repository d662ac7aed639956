name: Real weights

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  edge:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install, with the CPU build of torch
        run: pip install uv && uv pip install --system --torch-backend cpu ".[verify]"
      - name: Check d3-edge
        run: python verify/run_all.py --model edge --report edge.md
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # optional
      - name: Show the report
        if: ${{ !cancelled() }}
        run: cat edge.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: edge-report
          path: edge.md
