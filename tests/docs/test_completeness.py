"""Every public name is documented, and every link has a target."""

import inspect
import re

import pytest
import typer

import cfsql
from cfsql.cli import app
from cfsql.config.similarities import SIMILARITIES
from tests.helpers.paths import ROOT

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
ERROR_CLASSES = [
    value
    for value in vars(cfsql).values()
    if inspect.isclass(value) and issubclass(value, cfsql.CfsqlError) and value is not cfsql.CfsqlError
]
PUBLIC_NAMES_BY_PAGE = {
    "cli": [*typer.main.get_command(app).commands, *(error_class.__name__ for error_class in ERROR_CLASSES)],
    "python": [name for name in vars(cfsql.Database) if not name.startswith("_")],
    "models": [*cfsql.PRESETS, *SIMILARITIES, *vars(cfsql.Model())],
}


def find_undocumented_names(names, text):
    """Return the `names` that start no code span in `text`. `a=1` documents a, and `also_bought` does not."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}(?![\w+])", text)]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_name", PUBLIC_NAMES_BY_PAGE)
def test_public_names_are_documented(page_name):
    assert find_undocumented_names(PUBLIC_NAMES_BY_PAGE[page_name], PAGES[page_name].read_text()) == []


@pytest.mark.parametrize("name", ["a", "b", "c", "k"])
def test_undocumented_one_letter_setting_is_detected(name):
    text = re.sub(rf"`{name}\b[^`]*`", "", PAGES["models"].read_text())
    assert find_undocumented_names(vars(cfsql.Model()), text) == [name]


@pytest.mark.parametrize("error_class", ERROR_CLASSES)
def test_exit_code_is_documented(error_class):
    assert re.search(rf"(?m)^\| {error_class.exit_code} \|.*`{error_class.__name__}`", PAGES["cli"].read_text())


@pytest.mark.parametrize("page_name", PAGES)
def test_links_have_targets(page_name):
    page = PAGES[page_name]
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.is_file()
        if anchor:
            assert anchor in list_anchors(target)
