"""The manual's examples run, its links lead somewhere, and its reference matches the code.

A page's `python` blocks run in order, in one namespace. A block under the line `<!-- not run -->`
is only parsed.
"""

import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import ck_jax as ck

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
BLOCK = re.compile(r"(<!-- not run -->\n)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pages(pattern):
    found = [page for page in PAGES if re.search(pattern, page.read_text())]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages(BLOCK)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(2))  # so that errors name the page's line
        code = compile(above + block[2], page, "exec")
        if not block[1]:
            with ck.backend("auto"):
                exec(code, namespace)


def test_links_lead_to_files():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+)[#)]", BLOCK.sub("", page.read_text()))
        if not (page.parent / target).exists()
    ]
    assert not broken


def test_links_lead_to_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())
        if anchor not in anchors(page.parent / (target or page.name))
    ]
    assert not broken


def test_the_reference_gives_each_public_name_its_signature():
    blocks = re.findall(r"```text\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    listed = dict(re.findall(r"^ck\.(\w+)(\([^)]*\))?", "".join(blocks), re.MULTILINE))
    assert sorted(listed) == sorted(ck.__all__)
    for name, text in listed.items():
        if text:
            written = eval(f"lambda {text[1:-1]}: None".replace("\n", ""), {"jnp": jnp})
            assert parameters(written) == parameters(getattr(ck, name)), name


def test_the_paths_that_the_architecture_names_exist():
    paths = re.findall(r"`((?:_\w+|ck_jax|ffi|tests)/[\w/.]+)`", ARCHITECTURE.read_text())
    assert paths
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "ck_jax" / p).exists())]


def test_the_architecture_says_where_each_op_is():
    rows = re.findall(r"^\| (`[^|]+`) \| `(_ops/[\w/.]+)` \|", ARCHITECTURE.read_text(), re.M)
    places = {name: at for names, at in rows for name in names.split("`")[1::2]}
    modules = {name: getattr(ck, name).__module__ for name in ck.__all__ if name.islower()}
    ops = {name: module for name, module in modules.items() if module.startswith("ck_jax._ops.")}
    assert places.keys() == ops.keys()
    for name, module in ops.items():
        assert Path(*module.split(".")[1:]).is_relative_to(places[name].removesuffix(".py")), name


def parameters(fn):
    return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
