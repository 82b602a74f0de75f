# shellcheck shell=bash
# Gives .venv NIXL, which carries KV from a prefill to a decode worker.

# PyPI has only CUDA builds, which run on a CPU too. ROCm's is nixl_rocm, and comes with vLLM's image.
provide_nixl() {
    [[ $BUILD != rocm ]] || return 0
    local pins cuda
    # One that came with an installed vLLM is the one that it was tested with.
    cuda=$("$VENV/bin/python" -c '
import runpy, sys
from importlib.util import find_spec
from pathlib import Path

if (nixl := find_spec("nixl")) is None or nixl.origin.startswith(sys.prefix):
    torch = runpy.run_path(str(Path(find_spec("torch").origin).with_name("version.py")))
    print((torch["cuda"] or "12").partition(".")[0])')
    [[ -n $cuda ]] || return 0
    mapfile -t pins < <(grep -E "^nixl(-cu$cuda)?==" "$LOCKS/nixl.txt")
    # Without --no-deps, pip would take the builds for both CUDA versions.
    step "Installing NIXL" pip_install --no-deps "${pins[@]}"
}
