import re
from pathlib import Path

import pytest

import szmod._compiler

IMPORT_ORDER = ["errors", "tracing", "ir", "lowering", "codegen", "runtime"]


@pytest.mark.parametrize("subpackage", IMPORT_ORDER[1:])
def test_subpackage_imports_only_earlier_subpackages(subpackage):
    paths = (Path(szmod._compiler.__file__).parent / subpackage).rglob("*.py")
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    imported = set(re.findall(r"szmod\._compiler(?:\.| import )(\w+)", source))
    assert subpackage in imported
    assert imported <= set(IMPORT_ORDER[: IMPORT_ORDER.index(subpackage) + 1])
