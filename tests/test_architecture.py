"""Each package imports only its own lower layers, and the code that runs in Blender only what Blender has."""

import ast
import sys

import pytest

from helpers.scenes import ROOT

BACKEND = "backend/splatward"
CORE = "shared/splatward_core"
ADDON = "blender_addon"

# From top to bottom. A module may import its own layer and those after it. The names in a set share a layer.
LAYERS = {
    BACKEND: [
        {"__main__"},
        {"cli"},
        {"__init__"},
        {"server"},
        {"batching"},
        {"api"},
        {"execution"},
        {"jobs"},
        {"report"},
        {"evaluation"},
        {"protection"},
        {"editing"},
        {"models"},
        {"planning"},
        {"rendering"},
        {"ops"},
        {"engine"},
    ],
    CORE: [
        {"__init__"},
        {"fingerprints"},
        {"rpc"},
        {"settings"},
        {"formats"},
        {"scene"},
        {"coroutines", "errors", "files", "home", "lazy_rows", "logging_config", "notices", "torch_install", "version"},
    ],
    ADDON: [
        {"__init__"},
        {"ui"},
        {"operators"},
        {"viewport"},
        {"client"},
        {"properties"},
        {"data"},
        {"runtime"},
        {"core"},
        {"splatward_core"},  # the copy in the zip
    ],
}
THIRD_PARTY_MODULES = {
    CORE: {"numpy", "plyfile", "zmq", "PIL", "zstandard"},
    ADDON: {"numpy", "blf", "bpy", "bpy_extras", "gpu", "gpu_extras", "mathutils"},
}


def list_imports(path, package):
    """Return the dotted name of each import in `path`. A relative one starts with "." at the root of `package`."""
    parents = ["", *path.relative_to(ROOT / package).parts[:-1]]
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= len(parents), f"{path} imports from outside its package"
            prefix = parents[: len(parents) + 1 - node.level] if node.level else []
            if node.module:
                prefix.append(node.module)
            names += [".".join([*prefix, alias.name]) for alias in node.names]
    return names


def list_absolute_imports(package, excluded_file=None):
    """Return the top-level modules outside the standard library that `package` imports by absolute name."""
    paths = [path for path in (ROOT / package).rglob("*.py") if path.name != excluded_file]
    modules = {name.split(".")[0] for path in paths for name in list_imports(path, package)}
    return modules - {"", *sys.stdlib_module_names}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_only_to_lower_layers(package):
    layer_indices = {name: index for index, layer in enumerate(LAYERS[package]) for name in layer}
    violations = []
    for path in (ROOT / package).rglob("*.py"):
        importer = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for name in list_imports(path, package):
            if name.startswith(".") and layer_indices[name.split(".")[1]] < layer_indices[importer]:
                violations.append(f"{path.relative_to(ROOT)} imports {name}")
    assert violations == []


@pytest.mark.parametrize("package", THIRD_PARTY_MODULES)
def test_code_in_blender_imports_only_available_modules(package):
    # The add-on's core.py names splatward_core absolutely, for type checkers only.
    assert list_absolute_imports(package, excluded_file="core.py") == THIRD_PARTY_MODULES[package]


def test_backend_imports_neither_bpy_nor_itself_by_absolute_name():
    assert list_absolute_imports(BACKEND) & {"bpy", "splatward"} == set()
