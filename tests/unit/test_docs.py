import re
import shlex

import pytest
import typer

from doc_examples import DOC_PAGES, extract_commands
from meanflow_serve.cli import app


def test_every_documented_command_parses():
    group = typer.main.get_command(app)
    lines = [line for page in DOC_PAGES for line in extract_commands(page, "meanflow")]
    assert lines
    for line in lines:
        _, name, *arguments = shlex.split(line, comments=True)
        group.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_link_anchors_name_existing_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / (target or page.name)).read_text(), re.M)
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert anchor in slugs, f"{target}#{anchor}"
