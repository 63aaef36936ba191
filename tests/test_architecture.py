"""Imports run one way."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import lstmfast as lf

ROOT = Path(__file__).parent.parent
# A part may import those on earlier lines, and none on its own. Compiled modules come first.
ORDER = [
    {"checks", "extras", "settings"},
    {"threads", "schedules"},
    {"config", "losses"},
    {"cells"},
    {"graph"},
    {"symbols"},
    {"layers", "ops"},
    {"ctc", "optimizers", "plots", "quantization", "storage"},
    {"training"},
    {"conversion", "language"},
    {"keras", "onnx"},
    {"torch"},
    {"estimators", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(ORDER, 1) for part in parts}


def level_of(part):
    assert part.startswith("_") or part in LEVELS, f"give lstmfast.{part} its place in ORDER"
    return LEVELS.get(part, 0)


def names_imported_by(path):
    """Dotted, and within the package. Those in functions and in type annotations too."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                prefix = importlib.util.resolve_name(relative, package) + "."
            for alias in node.names:
                if (name := prefix + alias.name).startswith("lstmfast."):
                    yield name


def parts_imported_by(path):
    return [name.split(".")[1] for name in names_imported_by(path)]


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("lstmfast/**/*.py*")
        if path.suffix in (".py", ".pyi")
    }
    imports = {
        module: {
            name if name in paths else name.rpartition(".")[0] for name in names_imported_by(path)
        }
        for module, path in paths.items()
    }
    assert "lstmfast.graph.models" in imports["lstmfast.layers.base"]
    graphlib.TopologicalSorter(imports).prepare()


def test_each_module_of_layers_holds_a_public_layer_or_a_base_of_one():
    layers = [
        own
        for own in vars(lf.layers).values()
        if isinstance(own, type) and issubclass(own, lf.Layer)
    ]
    modules = {path.stem for path in ROOT.glob("lstmfast/layers/*.py")} - {"__init__"}
    homes = {own.__module__ for layer in layers for own in layer.__mro__}
    assert {f"lstmfast.layers.{name}" for name in modules} <= homes


def test_each_part_imports_only_those_below_it():
    paths = set(ROOT.glob("lstmfast/**/*.py")) - {ROOT / "lstmfast/__init__.py"}
    assert paths
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in sorted(paths)
        for own in [path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for part in parts_imported_by(path)
        if part != own and level_of(part) >= level_of(own)
    ]
    assert not upward


def test_compiled_modules_import_none_of_the_python_parts():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("pyx/**/*.p[xy][dix]"))
    imported = re.findall(r"^\s*from (?:\.|lstmfast\.)(\w+)", source, re.MULTILINE)
    assert imported and {part for part in imported if level_of(part)} == set()


def test_kernels_know_nothing_of_python_blas_or_openmp():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("include/**/*.h"))
    included = re.findall(r'#\s*include [<"](.+)[>"]', source)
    assert included and not [name for name in included if re.search("Python|numpy|blas|omp", name)]


def test_pytorch_is_needed_only_for_the_drop_in():
    script = """
import sys, numpy as np, pytest, lstmfast as lf
assert not {"h5py", "keras", "onnx", "torch"} & set(sys.modules)
sys.modules["torch"] = None
assert lf.from_torch({"weight": np.ones((2, 3))}, kind="linear").output_size == 2
with pytest.raises(ImportError, match="'torch' extra"):
    from lstmfast.torch import LSTM
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(lf.__file__).parents[1])
