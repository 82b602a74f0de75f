#!/usr/bin/env bash
# Builds arctic-inference, which `--speculate suffix` needs, into .venv or the environment of $PYTHON.
#
# It is published as source only. An isolated build would download a CUDA torch of several gigabytes just to
# import it, so this one borrows the installed torch and keeps the build tools in a temporary folder.
set -euo pipefail

python=${PYTHON:-$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin/python}

die() {
    echo "install_suffix.sh: $*" >&2
    exit 1
}

has_module() {
    "$python" -c "import importlib.util, sys; sys.exit(importlib.util.find_spec('$1') is None)"
}

command -v "$python" >/dev/null || die "$python does not exist. Run dev/setup.sh first, or set PYTHON."
has_module arctic_inference && exit 0
has_module torch || die "the build imports torch, which $python lacks. Install vLLM first."
command -v "${CXX:-c++}" >/dev/null || die "no C++ compiler was found. Install g++, or set CXX."
has_module pip || "$python" -m ensurepip >/dev/null

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

echo "Building arctic-inference for suffix decoding (about a minute)" >&2
"$python" -m pip install --quiet --no-warn-conflicts --target "$tools" \
    nanobind==2.9.2 'cmake>=3.18,<5' 'grpcio-tools>=1.70,<2' 'setuptools>=70.1'

# CMake takes the first Python on PATH, and asks it where nanobind is.
PATH="$(dirname "$(command -v "$python")"):$tools/bin:$PATH" PYTHONPATH=$tools \
    "$python" -m pip install --quiet --no-deps --no-build-isolation --require-hashes --requirement /dev/stdin \
    <<<'arctic-inference==0.3.0 --hash=sha256:7f22e3e1b1071c6061c0d6951be17c0fb50b08d06d6e543144c8f52faba60a36'
"$python" -c 'import arctic_inference.suffix_decoding'
