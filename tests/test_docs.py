"""The README and the docs: their code runs, and their links lead somewhere."""

import ast
import inspect
import os
import re
import subprocess
import sys
import textwrap
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

import shufcache
from tests.support import require

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FRAMEWORKS = {"accelerate", "grain", "jax", "keras", "lightning", "ray", "tensorflow", "torch", "transformers"}
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    lines_above: int
    code: str


def blocks(page, language):
    text = page.read_text("utf-8")
    found = (match for match in FENCE.finditer(text) if match[2] == language)
    return [Block(text.count("\n", 0, match.start(3)), textwrap.dedent(match[3])) for match in found]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def missing_frameworks(block):
    names = set()
    for node in ast.walk(ast.parse(block.code)):
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module.partition(".")[0])
    return sorted(name for name in names & FRAMEWORKS if find_spec(name) is None)


def anchors(page):
    """The fragments that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_python_blocks_of_a_page_run_as_one_program(page, tmp_path):
    # Each block keeps its line numbers, so that a traceback points into the page.
    program, missing = "", []
    for block in blocks(page, "python"):
        if missing := missing_frameworks(block):
            break
        program += "\n" * (block.lines_above - program.count("\n")) + block.code

    # In a process of its own, since a page may register types, and with `~` kept inside the test's folder.
    command = [sys.executable, "-c", f"exec(compile({program!a}, {str(page)!a}, 'exec'))"]
    environment = os.environ | {"HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    for name in missing:
        require(name)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    assert [name_of(page) for page in PAGES[1:] if f"]({name_of(page)})" not in prose(README)] == []


def test_ci_runs_the_test_command_of_the_readme():
    [command] = [block.code.strip() for block in blocks(README, "sh") if "pytest" in block.code]
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()


def spelled(name, function):
    """A signature as the reference writes it: no annotations, and no `self`."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return name + str(inspect.Signature([each for each in parameters if each.name != "self"])).replace("'", '"')


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        elif inspect.isfunction(value):
            yield spelled(name, value)
        else:
            yield name if module is shufcache else spelled(name, value.__init__)
            for member, definition in vars(value).items():
                if not member.startswith("_") and getattr(definition, "__name__", member) == member:
                    yield spelled(member, definition) if inspect.isfunction(definition) else member


@pytest.mark.parametrize("adapter", [None, "torch", "tensorflow", "keras", "ray"])
def test_the_reference_has_every_public_name_with_its_signature(adapter):
    module = shufcache if adapter is None else require(adapter) and import_module(f"shufcache.{adapter}")
    quoted = re.findall(r"`(?:[\w.]+\.)?([^`]+)`", (ROOT / "docs" / "reference.md").read_text("utf-8"))
    assert [name for name in public_names(module) if name not in quoted] == []
