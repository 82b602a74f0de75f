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
REQUIREMENTS = {
    "speculators": ["datasets>=4", "torchvision", "transformers<5", "ruff; extra == 'dev'"],
    "ai-dynamo": ["aisimulate==0.13.0", "redis<9"],
    "ai-dynamo-runtime": ["pydantic>=2.10"],
}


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
    assert set(re.findall(r"FROM ([^$]\S+) AS", DOCKERFILE.read_text())) == set(composed)


def test_with_the_images_variables_a_launch_leaves_a_mounted_venv_alone(tmp_path):
    for part in ("launch", "components"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "draftlane"):
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/used\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    installed = Path(sys.executable).parent
    env = dict(re.findall(r"(\w+)=(\w+)", DOCKERFILE.read_text().rpartition("\nENV ")[2]))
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
    """Gives `install` an engine, and a pip that would add the named packages. Returns pip's real installs."""

    def prepare(version, *added, engine="vllm", has=()):
        needs = "Requires-Dist: pydantic[email]>=2.12\nRequires-Dist: av; extra == 'audio'"
        (tmp_path / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n{needs}\n")
        installed = [engine, *has] if version else []
        monkeypatch.setattr(
            install, "distributions", lambda name: [PathDistribution(tmp_path)] if name in installed else []
        )
        monkeypatch.setattr(install, "requires", lambda name: REQUIREMENTS.get(name))
        monkeypatch.setattr(install, "find_spec", {"pip": "found"}.get)
        monkeypatch.setattr(install, "python", lambda *arguments: None)
        monkeypatch.setattr(install, "install_apart", lambda wheel: installs.append("apart"))
        installs = []

        def pip_install(*arguments):
            if arguments[0] == "--constraint":
                assert Path(arguments[1]).read_text() == "pydantic>=2.12\n"
                arguments = arguments[2:]
            if "--dry-run" not in arguments:
                installs.append([word.partition("==")[0] for word in arguments])
            return json.dumps({"install": [{"metadata": {"name": name}} for name in added]})

        monkeypatch.setattr(install, "pip_install", pip_install)
        return installs

    return prepare


@pytest.mark.parametrize(
    ("version", "build", "added"), [("0.32.0+rocm723", "rocm", "aetcd"), ("0.32.0", "cuda", "nvidia-ml-py")]
)
def test_a_vllm_image_can_train_and_keeps_what_vllm_brought(image, version, build, added):
    installs = image(version, added, has=["transformers"])
    install.main(build)
    assert installs == [
        ["--editable", str(ROOT)],
        ["--no-deps", "hs-connectors", "speculators"],
        ["datasets>=4"],
    ]


def test_only_the_cpu_image_is_given_nixl_and_without_its_cuda_dependencies(image):
    installs = image("0.32.0+cpu")
    install.main("cpu", wheel=True)
    assert (installs[0], installs[-1]) == ([str(ROOT)], ["--no-deps", "nixl", "nixl-cu12"])


@pytest.mark.parametrize(
    ("has", "more"),
    [(["pydantic"], [["--no-deps", "ai-dynamo-runtime", "ai-dynamo"], ["redis<9"]]), (["ai-dynamo"], [])],
)
def test_another_engine_is_given_only_upstreams_worker_unless_it_has_that(image, has, more):
    installs = image("0.5.21", engine="sglang", has=has)
    install.main("rocm", "sglang")
    assert installs == [*more, "apart"]


def test_no_package_of_another_engine_is_replaced(image):
    installs = image("0.5.21", "redis", "pydantic", engine="sglang", has=["pydantic"])
    with pytest.raises(SystemExit, match="put pydantic into"):
        install.main("rocm", "sglang")
    assert ["redis<9"] not in installs


SETUP = """
set -eu
[[ $* == "--hardware cpu" && -z ${PIP_CONSTRAINT:-}${PYTHONPATH:-} ]]
"$PYTHON" -m venv --without-pip "$DRAFTLANE_VENV"
cd "$DRAFTLANE_VENV"
echo 'import sys; print(*sys.argv[1:], file=open(sys.prefix + "/pip.log", "w"))' >"$(echo lib/*/*)/pip.py"
echo "$OUR_SOURCE" >"$(echo lib/*/site-packages)/draftlane.pth"
printf '#!/bin/sh\\necho "$LD_LIBRARY_PATH|${PYTHONPATH:-}|$*"' >bin/draftlane
chmod +x bin/draftlane
"""


@pytest.mark.parametrize("target", ["workspace", "runtime"])
def test_beside_another_engine_the_launch_script_runs_each_part_on_its_own_python(
    target, tmp_path, monkeypatch
):
    """dev/setup.sh is stood in for by one that installs nothing."""
    checkout, venv, command = tmp_path / "checkout", tmp_path / "opt/.venv", tmp_path / "draftlane"
    (checkout / "dev").mkdir(parents=True)
    (checkout / "dev/setup.sh").write_text(SETUP)
    for name, value in {"CHECKOUT": checkout, "VENV": venv, "COMMAND": command}.items():
        monkeypatch.setattr(install, name, value)
    engines = {"PIP_CONSTRAINT": "/engine/pins", "PYTHONPATH": "/engine", "LD_LIBRARY_PATH": "/engine/lib"}
    for name, value in (engines | {"OUR_SOURCE": str(ROOT / "components")}).items():
        monkeypatch.setenv(name, value)

    install.install_apart(wheel=target == "runtime")
    assert (venv / "pip.log").exists() == (target == "runtime")
    (packages,) = venv.glob("lib/*/site-packages")
    assert subprocess.check_output([command, "a"], text=True) == f"{packages}/torch/lib:/engine/lib||a\n"

    stage = DOCKERFILE.read_text().partition(f" AS {target}\n")[2].partition("\nFROM ")[0]
    env = dict(re.findall(r"(\w*PYTHON|DRAFTLANE_\w+)=(\w+)", stage)) | {"HOME": str(tmp_path)}
    env["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env |= {"NATS_SERVER": f"127.0.0.1:{(port := free_ports(2))}", "ETCD_ENDPOINTS": f"127.0.0.1:{port + 1}"}
    launch = (
        ROOT / "launch" if target == "workspace" else shutil.copytree(ROOT / "launch", venv.parent / "launch")
    )
    script = ["bash", launch / "agg_spec_decoding.sh", "--framework", "sglang", "--dry-run"]
    printed = subprocess.check_output(script, env=env, text=True)
    assert " python3 -m dynamo.sglang " in printed
    for part in ("worker", "router", "frontend"):
        assert f"{command} {part}" in printed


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
