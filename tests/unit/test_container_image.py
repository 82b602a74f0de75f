"""What goes into the image: the Dockerfile, its install step, and the compose files beside it."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from container import install
from draftlane.cluster.settings import free_ports

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "container/Dockerfile"


def tool(name, *arguments):
    command = [Path(sys.executable).with_name(name), *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_dockerfile_passes_the_linter():
    # Its slow checks would ask the registries about each image.
    tool("tally", "lint", "--slow-checks=off", "--fail-level=info", "--context=.", DOCKERFILE)


def test_the_compose_files_follow_the_specification():
    tool("check-jsonschema", "--builtin-schema=vendor.compose-spec", *ROOT.glob("dev/**/*compose*.y*ml"))


def test_the_image_has_the_servers_that_compose_runs():
    composed = re.findall(r"image: (\S+)\n(?! +profiles)", (ROOT / "dev/docker-compose.yml").read_text())
    assert set(re.findall(r"FROM (\S+) AS", DOCKERFILE.read_text())) == set(composed)


def test_with_the_images_variables_a_launch_leaves_a_mounted_venv_alone(tmp_path):
    for part in ("launch", "components"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "draftlane"):
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/used\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    installed = Path(sys.executable).parent
    env = dict(re.findall(r"(\w+)=(\w+)", DOCKERFILE.read_text().partition("\nENV ")[2]))
    env |= {"PATH": f"{installed}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env |= {"NATS_SERVER": f"127.0.0.1:{(port := free_ports(2))}", "ETCD_ENDPOINTS": f"127.0.0.1:{port + 1}"}

    command = ["bash", tmp_path / "launch/agg_spec_decoding.sh", "--dry-run"]
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert f"{installed}/draftlane " in printed
    assert "setup.sh" not in printed
    assert not (tmp_path / "used").exists()


def test_our_dependencies_resolve_without_cuda_or_an_engine():
    image = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_35"]
    pins = tool(
        "uv", "pip", "compile", "pyproject.toml", *image, "--system-certs", "--no-header", "--no-annotate"
    )
    names = [pin.partition("==")[0] for pin in pins.split()]
    assert "ai-dynamo-runtime" in names
    assert install.forbidden(names, "rocm") == []


@pytest.fixture
def image(tmp_path, monkeypatch):
    """Gives `install` a vLLM, and a pip that would add the named packages. Returns pip's real installs."""

    def prepare(version, *added):
        needs = "Requires-Dist: pydantic[email]>=2.12\nRequires-Dist: av; extra == 'audio'"
        (tmp_path / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n{needs}\n")
        monkeypatch.setattr(
            install, "distributions", lambda name: [PathDistribution(tmp_path)] * bool(version)
        )
        monkeypatch.setattr(install, "find_spec", lambda name: None)
        installs = []

        def pip_install(*arguments):
            if "--dry-run" not in arguments:
                installs.append(Path(arguments[1]).read_text() if "--constraint" in arguments else arguments)
            return json.dumps({"install": [{"metadata": {"name": name}} for name in added]})

        monkeypatch.setattr(install, "pip_install", pip_install)
        return installs

    return prepare


@pytest.mark.parametrize(
    ("version", "build", "added"), [("0.32.0+rocm723", "rocm", "aetcd"), ("0.32.0", "cuda", "nvidia-ml-py")]
)
def test_the_install_keeps_to_the_versions_that_vllm_allows(image, version, build, added):
    installs = image(version, added)
    install.main(build)
    assert installs == ["pydantic>=2.12\n"]


def test_only_the_cpu_image_is_given_nixl_and_without_its_cuda_dependencies(image):
    installs = image("0.32.0+cpu")
    install.main("cpu")
    assert [word.partition("==")[0] for word in installs[1]] == ["--no-deps", "nixl", "nixl-cu12"]


@pytest.mark.parametrize(
    ("version", "build", "added", "message"),
    [
        ("0.32.0+rocm723", "rocm", "nvidia_cublas", "nvidia-cublas into the rocm image"),
        ("0.32.0+rocm723", "rocm", "nixl-cu12", "nixl-cu12 into"),
        ("0.32.0+cpu", "cpu", "cupy-cuda12x", "cupy-cuda12x into"),
        ("0.32.0", "cuda", "torch", "torch into"),
        ("0.32.0", "rocm", "aetcd", "is a cuda build, and the image is for rocm"),
        ("", "cpu", "aetcd", "has no vLLM"),
    ],
)
def test_nothing_is_installed_where_it_would_spoil_the_image(image, version, build, added, message):
    installs = image(version, added)
    with pytest.raises(SystemExit, match=message):
        install.main(build)
    assert installs == []
