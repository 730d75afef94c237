"""The manual: its links resolve, and it names every command and setting."""

import dataclasses
import re
from pathlib import Path

import click
import pytest

from modelfs import cli
from modelfs.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose(ROOT / "README.md"), re.MULTILINE))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_and_option_is_named(name):
    manual = "".join(page.read_text() for page in PAGES)
    assert f"| `{name}" in prose(ROOT / "docs/commands.md")
    pending = [cli.modelfs.commands[name]]
    for command in pending:
        pending += command.commands.values() if isinstance(command, click.Group) else ()
        for option in (param for param in command.params if isinstance(param, click.Option)):
            assert any(re.search(rf"[`\[ ]{flag}\b", manual) for flag in option.opts), option.opts


def test_every_setting_has_a_row():
    page = prose(ROOT / "docs/configuration.md")
    assert not [it.name for it in dataclasses.fields(Config) if f"\n| `{it.name}` |" not in page]
