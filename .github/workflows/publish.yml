name: Publish to the Comfy Registry

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Check that the owner's values in pyproject.toml are set
        run: "! grep -nE '^(Repository|PublisherId) = .*REPLACE-ME' pyproject.toml"
      - uses: Comfy-Org/publish-node-action@v1
        with:
          personal_access_token: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
