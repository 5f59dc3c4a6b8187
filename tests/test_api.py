"""Hold every docstring in docs/api.md to its signature, its example and the tables that it really returns."""

import doctest
import inspect
import re
from copy import deepcopy
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name

import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot as plt

from simvi_mo.io.compat import without_pulling

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
#: Tables whose columns are features, motifs, components, bins or those of the user's file.
NAMED_BY_THE_DATA = {
    "Effects.embedding", "Effects.values", "Model.predict", "Profiles.values", "counterfactual", "join_table",
    "ligand_receptor_correlation", "ligand_receptor_strength", "motif_deviations", "read_table",
}  # fmt: skip


def listed():
    """Yield the dotted path of each function, class and documented method that the page's directives take in."""
    for kind, path in re.findall(r"\.\. auto(\w+):: ([\w.]+)", PAGE):
        path = path if "." in path else f"simvi_mo.{path}"
        for each in [f"{path}.{name}" for name in resolve_name(path).__all__] if kind == "module" else [path]:
            found = resolve_name(each)
            if inspect.isfunction(found) or (inspect.isclass(found) and found.__module__.startswith("simvi_mo")):
                yield each
            if inspect.isclass(found) and found.__module__.startswith("simvi_mo."):  # plugins' methods are not listed
                methods = (
                    name for name, member in vars(found).items() if inspect.isfunction(member) and member.__doc__
                )
                yield from (f"{each}.{name}" for name in methods if name[0] != "_")


PUBLIC = list({resolve_name(path): path for path in listed()}.values())


def entries(text):
    """Give the indented text under each name of a numpydoc or definition list."""
    found = re.findall(r"(?m)^(\S.*?)(?: : .*)?\n((?: +.*\n?|\n(?= ))+)", text)
    return {
        name.strip("`").lstrip("*"): inspect.cleandoc("\n" + body) for term, body in found for name in term.split(", ")
    }


def section(documented, title):
    parts = re.split(r"(?m)^(\w+)\n-{3,}\n", inspect.cleandoc(documented.__doc__ or ""))
    return dict(zip(parts[1::2], parts[2::2], strict=True)).get(title, "")


def run(text, names, path):
    """Run doctest text, and leave what it defines in `names`."""
    test, report = doctest.DocTestParser().get_doctest(text, names, path, None, None), []
    outcome = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
    assert outcome.attempted, f"{path} has no example."
    assert not outcome.failed, "".join(report)
    names |= test.globs


def tables(function, result):
    """Yield the name and documentation of each table in a result, with the table."""
    if isinstance(result, pd.DataFrame):
        yield function.__qualname__, section(function, "Returns"), result
    elif type(result).__module__.startswith("simvi_mo."):
        for name, text in entries(section(type(result), "Attributes")).items():
            if isinstance(table := getattr(result, name), pd.DataFrame):
                yield f"{type(result).__name__}.{name}", text, table


@pytest.fixture(scope="module")
def setup():
    matplotlib.use("agg")
    run(re.search(r"```pycon\n(.*?)```", PAGE, re.DOTALL)[1], names := {"__name__": __name__}, "docs/api.md")
    return names


@pytest.mark.parametrize("path", PUBLIC)
def test_each_parameter_has_an_entry_and_none_is_stale(path):
    found = resolve_name(path)
    called = found.__init__ if inspect.isclass(found) else found
    parameters = inspect.signature(called).parameters.keys() - {"self"} if inspect.isfunction(called) else set()
    if attributes := entries(section(found, "Attributes")).keys():  # a result, which users do not build
        assert {name for name in inspect.get_annotations(found) if name[0] != "_"} <= attributes
        assert attributes <= {*parameters, *dir(found)}
    else:
        assert entries(section(found, "Parameters")).keys() == parameters


@pytest.mark.parametrize("path", PUBLIC)
def test_the_example_runs_and_each_returned_column_has_an_entry(path, setup, tmp_path, monkeypatch, request):
    found, results = resolve_name(path), []
    example, (owner, _, name) = section(found, "Examples"), path.rpartition(".")
    if inspect.isfunction(found):
        assert re.search(rf"\b{name}\b", example), f"{path} has no example that uses it."

        @wraps(found)
        def recording(*arguments, **options):
            results.append(found(*arguments, **options))
            return results[-1]

        monkeypatch.setattr(resolve_name(owner), name, recording)
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: plt.close("all"))
    with without_pulling():
        copiers = {"mdata": lambda mdata: mdata.copy(), "model": deepcopy, "fx": deepcopy}
        copies = {key: copy(setup[key]) for key, copy in copiers.items() if key in example}

    run(example, {"__name__": __name__, "smo": setup["smo"], **copies}, path)

    for title, text, table in (each for result in results for each in tables(found, result)):
        if title not in NAMED_BY_THE_DATA:
            missing = [column for column in table if not any(fnmatchcase(column, entry) for entry in entries(text))]
            assert not missing, f"{title} has no entry for {missing}."
