"""What the installed vLLM supports, read from its source. Importing it would take ten seconds and torch."""

import ast
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from draftlane.engines.vllm.plan import capabilities
from draftlane.engines.vllm.plan.context import Software
from draftlane.planning.hardware import Hardware

_REGISTRY_ENTRY = re.compile(r'^    "(\w+)": \(\s*"([\w.]+)",\s*"(\w+)"', re.MULTILINE)
_CONNECTOR_PACKAGES = ("nixl", "nixl_rocm", "mori")
_FOREIGN_BASES = ("nn.Module", "torch.nn.Module", "Generic")


def find_software(target_architecture: str | None, hardware: Hardware) -> Software:
    release, build = capabilities.planned_for(hardware), capabilities.build_for(hardware)
    software = replace(_read_installed(target_architecture), vllm=release)
    if build and build.capabilities is release and not build.is_known:
        return replace(software, unknown_version=build.version)
    return software


def _read_installed(target_architecture: str | None) -> Software:
    triton, vllm = _package_folder("triton"), _package_folder("vllm")
    has_cpu_triton = triton is not None and (triton / "backends" / "cpu").is_dir()
    if vllm is None:
        return Software(has_cpu_triton=has_cpu_triton)

    models = vllm / "model_executor" / "models"
    registry = {name: home for name, *home in _REGISTRY_ENTRY.findall(_source(models / "registry.py"))}
    home = registry.get(target_architecture)
    lacks_aux_layers = home is not None and _surely_lacks_eagle3(models, *home)
    return Software(
        architectures=frozenset(registry),
        without_aux_layers=frozenset([str(target_architecture)] if lacks_aux_layers else []),
        has_cpu_triton=has_cpu_triton,
        missing=frozenset(name for name in _CONNECTOR_PACKAGES if find_spec(name) is None),
    )


def _surely_lacks_eagle3(models: Path, module: str, name: str) -> bool:
    """Neither the class nor any of its bases has vLLM's SupportsEagle3. False wherever there is doubt."""
    source = _source(models / f"{module}.py")
    if not source or "eagle3" in source.lower():
        return False
    statements = ast.parse(source).body
    classes = {node.name: node for node in statements if isinstance(node, ast.ClassDef)}
    imports = {
        alias.asname or alias.name: ((node.module or "").rpartition(".")[2], alias.name)
        for node in statements
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }

    def lacks(base: str) -> bool:
        if base in classes:
            return all(lacks(ast.unparse(node).partition("[")[0]) for node in classes[base].bases)
        if base in imports and base not in _FOREIGN_BASES:
            return imports[base][0].startswith("interfaces") or _surely_lacks_eagle3(models, *imports[base])
        return base in _FOREIGN_BASES

    return lacks(name)


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _source(path: Path) -> str:
    return path.read_text("utf-8") if path.is_file() else ""
