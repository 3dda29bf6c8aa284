name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  release:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    env:
      BASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
      - run: make dist BASE_URL="$BASE_URL"
      - name: Check that the tag names this version
        run: test "$(dist/release/mcpc.pyz version)" = "mcpc ${GITHUB_REF_NAME#v}"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cat > notes.md <<EOF
          Linux and macOS:

              curl -fsSL $BASE_URL/install.sh | sh

          Windows:

              irm $BASE_URL/install.ps1 | iex

          The changes are in CHANGELOG.md.
          EOF
          gh release create "$GITHUB_REF_NAME" dist/release/* --verify-tag --title "mcpc ${GITHUB_REF_NAME#v}" --notes-file notes.md
