#!/usr/bin/env bash
# Renders the book in a fresh environment, as the Pages workflow does: .github/pages.sh [OUT]
set -euo pipefail
out=$(realpath -m "${1:-out}")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Every dependency in pyproject.toml but those that only train, which are several gigabytes.
python3 - >"$scratch/requirements.txt" <<'END'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        if re.match(r"[\w.-]+", requirement)[0] not in ("peft", "torch", "transformers"):
            print(requirement)
END

python3 -m venv "$scratch/venv"
install=("$scratch/venv/bin/pip" install --quiet --no-compile --disable-pip-version-check)
"${install[@]}" --constraint constraints.txt --requirement "$scratch/requirements.txt"
"${install[@]}" --no-deps --editable .
env -u PYTHONPATH -u PYTHONDONTWRITEBYTECODE "$scratch/venv/bin/offtarget" render --out "$out"
