#!/usr/bin/env bash
# Builds Draftlane's image on vLLM's official one, with NATS and etcd inside. It needs no token.
#
# Usage: ./container/build.sh [--framework VLLM] [options]
#   --hardware KIND     mi300x, mi355x, cuda or cpu; default: detected
#   --tag NAME          default: draftlane:latest-vllm-rocm, -cuda or -cpu
#   --base-image IMAGE  another image that has vLLM, such as a mirror of the official one
#   --no-cache          builds every layer again
#   --dry-run           prints the command
set -euo pipefail
# shellcheck source=container/lib.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib.sh"

official_image() {
    local version
    version=$(sed -n 's/^ARG VLLM_IMAGE=.*://p' "$ROOT/container/Dockerfile")
    case $BUILD in
        rocm) echo "vllm/vllm-openai-rocm:$version" ;;
        cuda) echo "vllm/vllm-openai:$version" ;;
        cpu) echo "vllm/vllm-openai-cpu:$version-$(uname -m | sed s/aarch64/arm64/)" ;;
    esac
}

tag='' base='' flags=()
while (($#)); do
    WORDS=1
    case $1 in
        --tag | --tag=*) take_value "$@" && tag=$VALUE ;;
        --base-image | --base-image=*) take_value "$@" && base=$VALUE ;;
        --no-cache) flags+=("$1") ;;
        *) shared_option "$@" ;;
    esac
    shift "$WORDS"
done
choose_build

say "Building ${tag:=$DEFAULT_IMAGE} for $HARDWARE"
become_docker build --file "$ROOT/container/Dockerfile" --tag "$tag" \
    --build-arg "VLLM_IMAGE=${base:-$(official_image)}" --build-arg "BUILD=$BUILD" "${flags[@]}" "$ROOT"
