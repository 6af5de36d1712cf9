name: benchmark

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
  pull_request:
    types: [labeled]

permissions:
  contents: read

env:
  CONFIG: benchmarks/configs/nightly.yaml
  HISTORY_BRANCH: benchmark-history

jobs:
  measure:
    # The label is a maintainer's consent to run the pull request's code on these machines.
    if: >-
      vars.BENCHMARK_RUNNERS != ''
      && (github.event_name != 'pull_request' || github.event.label.name == 'benchmark')
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.BENCHMARK_RUNNERS) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install '.[bench]' && mkdir -p results
      - name: Measure this commit
        if: github.event_name != 'pull_request'
        run: heedful bench "$CONFIG" --out "results/$(date -u +%Y%m%dT%H%M%S).json"
      - name: Alternate the pull request and its base
        if: github.event_name == 'pull_request'
        run: >-
          heedful compare HEAD^1 HEAD --bench "$CONFIG --provider heedful"
          --markdown results/comment.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.runner }}
          path: |
            results/*.json
            results/*.md

  comment:
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' && github.event_name == 'pull_request' }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: results
      - name: Post each runner's comparison
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
          # A fork's token cannot comment, so its comparison is only in the run's summary.
          FROM_FORK: ${{ github.event.pull_request.head.repo.fork }}
        run: |
          for file in results/*/comment.md; do
            cat "$file" >> "$GITHUB_STEP_SUMMARY"
            [ "$FROM_FORK" = true ] || gh pr comment "$PULL_REQUEST" --body-file "$file"
          done

  publish:
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-latest
    concurrency: benchmark-history
    environment: github-pages
    permissions:
      contents: write
      id-token: write
      pages: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # the dashboard orders runs by their commits
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install '.[bench]'
      - name: Open the history
        run: |
          if git ls-remote --exit-code --heads origin "$HISTORY_BRANCH"; then
            git fetch --depth 1 origin "$HISTORY_BRANCH"
            git worktree add -B "$HISTORY_BRANCH" history FETCH_HEAD
          else
            git worktree add --orphan -b "$HISTORY_BRANCH" history
          fi
      - uses: actions/download-artifact@v4
        with:
          path: history
      - name: Store the new results
        working-directory: history
        run: |
          git add .
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit -m "Add results for $GITHUB_SHA"
          git push origin "$HISTORY_BRANCH"
      - run: mkdir site && heedful report history --out site/index.html
      - uses: actions/upload-pages-artifact@v4
        with:
          path: site
      - uses: actions/deploy-pages@v4
