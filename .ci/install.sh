#!/usr/bin/env bash
# Install into a clean venv outside the checkout, from a wheel and then from a git URL with extras, and use each install.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
install=(venv/bin/python -m pip install --quiet --constraint "$root/constraints.txt")

git clone --quiet "$root" source
venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
cp source/tests/{tiny,installed}.py source/README.md .
rm -rf source

"${install[@]}" wheels/*.whl
venv/bin/python installed.py
venv/bin/python -m pip uninstall --quiet --yes policy-zoo
"${install[@]}" "policy-zoo[deepspeed,bitsandbytes] @ git+file://localhost$root" # an older pip insists on a host
venv/bin/python installed.py --with-extras
