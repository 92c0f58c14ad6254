"""The docs agree with each other and with the source."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# Calls that change the whole process. Hooks on one module, optimizer or tensor are methods, with other names.
GLOBAL_HOOK = re.compile(
    r"\b(register_(module|optimizer)_\w+_hook|register_(at_fork|quantiz\w+|graph_pattern)|\w+\.register|"
    r"\w*safe_globals|signal\.signal|gc\.(disable|freeze)|csv\.field_size_limit|torch\.library\.Library)[(\"]"
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def sources():
    return [path.read_text() for folder in ("qtensor", "kernels") for path in (ROOT / folder).rglob("*.py")]


def wrapped_functions(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "wraps":
            yield node.args[0].value.partition(":")[2]


def unlisted(names):
    table = (ROOT / "docs" / "reference" / "hooks.md").read_text()
    return sorted(name for name in names if not re.search(rf"[`.]{re.escape(name)}`", table))


def test_every_wrap_is_in_the_table():
    names = {name for source in sources() for name in wrapped_functions(source)}
    assert "Trainer.train" in names
    assert unlisted(names) == []


def test_every_process_wide_hook_is_in_the_table():
    names = {match[1] for source in sources() for match in GLOBAL_HOOK.finditer(source)}
    assert "register_at_fork" in names
    assert unlisted(names) == []
