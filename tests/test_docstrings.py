"""Every public name is documented, its example runs, and the API page agrees with it."""

import dataclasses
import doctest
import enum
import inspect
import operator
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import szmod

API_PAGE = " ".join((Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8").split())
MODULES = ["metrics", "plot", "problems", "robustness", "schedules"]
NAMES = [
    *(name for name in szmod.__all__ if name not in MODULES),
    *(f"{module}.{name}" for module in MODULES for name in getattr(szmod, module).__all__),
]
# Their classes' examples show them.
METHODS = [
    "SZMOD.step", "SZMOD.backward", "AskTell.ask", "AskTell.tell", "AskTell.result", "Result.save",
    "Result.load", "Result.to_csv", "Front.to_csv", "problems.Quadratic.random",
]  # fmt: skip
RESULTS = ["Result", "Front", "robustness.AttackResult", "Status", "Backend"]
ERRORS = ["NonFiniteError", "CompileError"]
CALLABLES = [name for name in NAMES + METHODS if name not in RESULTS + ERRORS]


def get_object(name):
    return operator.attrgetter(name)(szmod)


def list_entries(name, section):
    """The names in a section such as `Args:`, or None if the docstring lacks it."""
    match = re.search(rf"^{section}:\n((?: .*\n?)+)", inspect.getdoc(get_object(name)), re.M)
    return match and re.findall(r"^    (\w[\w, ]*):", match[1], re.M)


def get_signature(name):
    parameters = inspect.signature(get_object(name)).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return inspect.Signature(plain)


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_has_arguments_result_and_errors(name):
    parameters, target = list(get_signature(name).parameters), get_object(name)
    assert (list_entries(name, "Args") or []) == parameters
    assert list_entries(name, "Raises") or not parameters
    if not inspect.isclass(target) and inspect.signature(target).return_annotation is not None:
        assert list_entries(name, "Returns") is not None


@pytest.mark.parametrize("name", CALLABLES)
def test_api_page_has_the_signature(name):
    signature = str(get_signature(name)).replace("'", '"')
    assert f"{name.rpartition('.')[2]}{signature}" in API_PAGE


@pytest.mark.parametrize("name", RESULTS)
def test_docstring_and_api_page_have_every_field(name):
    target = get_object(name)
    fields = target if issubclass(target, enum.Enum) else dataclasses.fields(target)
    assert list_entries(name, "Attributes") == [field.name for field in fields]
    assert [field.name for field in fields if f"`{field.name}`" not in API_PAGE] == []


@pytest.mark.parametrize("name", NAMES)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(get_object(name)), {}, name, None, 0)
    outcome = doctest.DocTestRunner().run(test)
    plt.close("all")
    assert outcome.attempted > 1
    assert outcome.failed == 0
    assert re.search(rf"\b{name.rpartition('.')[2]}\b", API_PAGE)
