"""docs/api.md names the whole public interface, and only what exists."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import pytest

import tipray

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
MEMBERS = sorted(set(re.findall(r"`(Run|Monitor|Model)\.(\w+)", PAGE)))


@pytest.mark.parametrize("name", tipray.__all__)
def test_every_public_name_is_listed(name):
    assert f"`tipray.{name}" in PAGE or f"## `{name}`" in PAGE


def test_every_method_that_run_defines_is_listed():
    names = {name for name in vars(tipray.Run) if not name.startswith("_")}
    assert names <= {member for owner, member in MEMBERS if owner == "Run"}


@pytest.mark.parametrize(("owner", "member"), MEMBERS)
def test_listed_member_documents_its_parameters(owner, member):
    value = getattr(getattr(tipray, owner), member)
    docstring = inspect.getdoc(value)
    assert docstring
    if callable(value):
        parameters = inspect.signature(
            value, annotation_format=Format.FORWARDREF
        ).parameters.keys() - {"self"}
        section = docstring.partition("Parameters\n")[2]
        assert [name for name in parameters if name not in section] == []
