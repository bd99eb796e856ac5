# Publishes the reference book. In the repository's settings, set Pages' source to GitHub Actions.
name: pages

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  render:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Rendering needs no torch, which would be most of the download.
      - run: |
          pip install --no-deps --editable .
          pip install --constraint constraints.txt filelock huggingface-hub ipykernel jupyter-book \
            matplotlib pandas papermill psutil scipy tqdm
      - run: offtarget render
      - uses: actions/upload-pages-artifact@v3
        with:
          path: out/book

  deploy:
    needs: render
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
