"""The rules of docs/architecture.md."""

import ast
import graphlib
import re

import pytest
from conftest import ROOT

from ffmcli.config.settings import MODELS, TASKS

LAYERS = """
    config.limits config.messages errors compat.presets config system kernels losses data.chunk
    temporal.decay data tables models formats.lines formats.stored compat.formats formats
    scoring conversion temporal backends training ranking search analysis api
    compat sklearn xlearn cli
""".split()  # noqa: SIM905
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted((ROOT / "ffmcli").rglob("*.py"))
}
COMPATIBILITY_MODULES = "ffmcli.compat.", "ffmcli.cli.libffm", "ffmcli.cli.xlearn"


def list_imports(module):
    """Return the package's modules that `module` imports, also inside functions."""
    names = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {path if path in TREES else node.module for path in paths}
    return (names & TREES.keys()) - {"ffmcli"}  # which only gives the version


def get_layer_index(module):
    """Return the index of the longest name in LAYERS that contains `module`."""
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"ffmcli.{layer}.")]
    return LAYERS.index(max(layers, key=len)) if layers else len(LAYERS)


def list_strings(tree):
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def test_modules_import_no_higher_layer():
    imports = [(module, imported) for module in TREES for imported in list_imports(module)]
    assert len(imports) > 500
    assert [pair for pair in imports if get_layer_index(pair[1]) > get_layer_index(pair[0])] == []


def test_imports_have_no_cycle():
    graph = graphlib.TopologicalSorter({module: list_imports(module) for module in TREES})
    assert {*graph.static_order()} == TREES.keys()


def test_only_optional_dependencies_and_recorded_kernels_are_imported_dynamically():
    pattern = re.compile(r"'(import_module|__import__)'")
    assert [module for module, tree in TREES.items() if pattern.search(ast.dump(tree))] == [
        "ffmcli.errors",
        "ffmcli.kernels.signatures",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted({*MODELS} - {"lr"}))  # lr is also a setting's name
def test_only_registries_and_compatibility_modules_name_a_model(model):
    modules = {module for module, tree in TREES.items() if model in list_strings(tree)}
    modules |= {module for module in TREES if f"ffmcli.models.{model}" in list_imports(module)}
    exceptions = *COMPATIBILITY_MODULES, f"ffmcli.models.{model}"
    assert {module for module in modules if not module.startswith(exceptions)} == {
        "ffmcli.config.settings",
        "ffmcli.models.registry",
    }


@pytest.mark.parametrize("task", sorted({*TASKS} - {"binary"}))  # binary is also a format's name
def test_only_losses_and_compatibility_modules_name_a_task(task):
    modules = {module for module, tree in TREES.items() if task in list_strings(tree)}
    exceptions = *COMPATIBILITY_MODULES, "ffmcli.losses."
    assert {module for module in modules if not module.startswith(exceptions)} == {
        "ffmcli.config.settings"
    }


def test_library_messages_contain_no_flags():
    exceptions = "ffmcli.cli", "ffmcli.compat.xlearn.params"
    trees = (tree for module, tree in TREES.items() if not module.startswith(exceptions))
    flag = re.compile(r"(^|[ (])(--[a-z]|-[kprlts]\b)")
    assert [text for tree in trees for text in list_strings(tree) if flag.search(text)] == []
