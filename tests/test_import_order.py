"""Imports follow the diagram in docs/architecture.md, and private names stay where they belong."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import szmod.robustness

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in ((ROOT / "python", "szmod"), (ROOT, "szmod_ext"))
    for path in (base / package).rglob("*.py")
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in FILES.items()}

# The packages that each may import, with all that those may import. Solvers and the evaluator
# share nothing but the requests in _core.
ALLOWED_IMPORTS = {
    "szmod_ext": [],
    "_torch_compat": [],
    "_core": ["szmod_ext", "_torch_compat"],
    "metrics": ["_core"],
    "problems": ["_core"],
    "schedules": ["_core"],
    "_differences": ["_core"],
    "_solvers": ["_differences", "metrics"],
    "_evaluation": ["_core"],
    "_compiler": ["_evaluation"],
    "_runtime": ["_solvers", "_evaluation"],
    "_api": ["_runtime"],
    "plot": ["_api"],
    "robustness": ["_api"],
    "szmod": ["_compiler", "plot", "problems", "robustness", "schedules"],
    "experiments": ["szmod"],
    "__main__": ["experiments"],
}


def list_imported_names(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_modules(module):
    names = {n if n in FILES else n.rpartition(".")[0] for n in list_imported_names(module)}
    return (names & FILES.keys()) - {module}


def get_package(module):
    return module.removeprefix("szmod.").partition(".")[0]


def list_reachable(package):
    return {package}.union(*map(list_reachable, ALLOWED_IMPORTS[package]))


def test_imports_point_one_way():
    violations = [
        (module, imported)
        for module in FILES
        for imported in list_imported_modules(module)
        if get_package(imported) not in list_reachable(get_package(module))
    ]
    assert violations == []


def test_the_diagram_lists_packages_above_those_that_they_import():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    diagram = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    rows = re.findall(r"^(\w+)", diagram, re.MULTILINE)
    assert rows == [
        "_api",
        "_runtime",
        "_solvers",
        "_differences",
        "_core",
        "_evaluation",
        "szmod_ext",
    ]
    # Requests in _core carry the call from the first five rows to the last two.
    for chain in (rows[:5], [rows[5], rows[4], rows[6]]):
        for i, package in enumerate(chain):
            assert list_reachable(package) & set(chain) == set(chain[i:])


def test_modules_have_no_import_cycle():
    # A package's own file gathers the names of its modules.
    graph = {m: list_imported_modules(m) for m, path in FILES.items() if path.stem != "__init__"}
    assert "szmod._solvers.step" in graphlib.TopologicalSorter(graph).static_order()


def test_experiments_use_public_names_only():
    public = {"szmod", "szmod.plot", "szmod.robustness"} | {
        f"{package.__name__}.{name}"
        for package in (szmod, szmod.robustness)
        for name in package.__all__
    }
    allowed = public | {"szmod._core.files.write_atomically"}
    private = [
        (module, name)
        for module in FILES
        if get_package(module) in ("experiments", "__main__")
        for name in set(list_imported_names(module)) - allowed
        if name.startswith("szmod") and not name.startswith("szmod.experiments")
    ]
    assert private == []


def test_private_torch_names_are_in_one_module():
    pattern = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._(version|buffers|schema|cdata)\b")
    users = {m for m, tree in TREES.items() if pattern.search(ast.unparse(tree))}
    # szmod_ext cannot import szmod, and reads only the schemas of its own ops.
    assert users == {"szmod._torch_compat", "szmod_ext.libraries"}


def test_ctypes_only_loads_libraries():
    users = [m for m in FILES if any("ctypes" in name for name in list_imported_names(m))]
    assert users == ["szmod_ext.libraries"]


def test_kernel_headers_include_neither_torch_nor_a_device():
    headers = (ROOT / "csrc" / "include").rglob("*.h")
    included = {
        name
        for path in headers
        for name in re.findall(r'#include [<"](\S+/\S+)[>"]', path.read_text(encoding="utf-8"))
    }
    assert {name.partition("/")[0] for name in included} == {"szmod"}


def test_importing_szmod_loads_no_optional_package():
    script = (
        "import sys, numpy.random, torch, tqdm; before = set(sys.modules); import szmod;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    required = {"szmod", "szmod_ext", "torch", "numpy", "tqdm", "filelock"}
    assert {name for name in loaded - sys.stdlib_module_names if name[0] != "_"} <= required
