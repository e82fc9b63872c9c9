#!/usr/bin/env bash
# Runs `check` and the speed benchmark on a machine without a network, which has JAX, Optax, chex, Orbax, SciPy,
# scikit-image, PyTorch and timm. It changes no installed package.
#
#   benchmarks/offline.sh fetch          # With a network: puts the other packages, all pure Python, into .wheels/.
#   benchmarks/offline.sh run [FLAG...]  # Without one. The flags go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [ "${1:-}" = fetch ]; then
  lacking='^(dm-haiku|jmp|tyro|typeguard|docstring-parser|nibabel|filelock|monai)=='
  grep -hE "$lacking" requirements.txt benchmarks/speed/requirements.txt |
    xargs "$python" -m pip download -q --no-deps --only-binary=:all: -d .wheels
elif [ "${1:-}" = run ]; then
  site=$(mktemp -d)
  trap 'rm -r "$site"' EXIT
  "$python" -m pip install -q --no-index --no-deps --target "$site" .wheels/*.whl
  export PYTHONPATH=$site PYTHONUNBUFFERED=1
  status=0
  "$python" run.py check || status=$?
  "$python" -m benchmarks.speed steps --peers="$(command -v "$python")" "${@:2}"
  exit $status
else
  sed -n 2,6p benchmarks/offline.sh >&2
  exit 2
fi
