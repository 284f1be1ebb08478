"""The first example of a page runs as written, and the public names stay as they are."""

import inspect
import re
from pathlib import Path

import pytest

import longtail as lt

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_first_example_trains(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names)
    assert names["embeddings"].stats()["user"].rows == 2


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > len(pages)
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def outline(function):
    """The arguments' names, kinds and order, which programs rely on."""
    parameters = inspect.signature(function).parameters.values()
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else 0)
        for p in parameters
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def public_surface():
    modules = {"": lt, "rules.": lt.rules, "optim.": lt.optim}
    for prefix, module in modules.items():
        for name in sorted(module.__all__):
            value = getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            yield prefix + name + (outline(value) if callable(value) and not is_error else "")
    for kind in (lt.Ids, lt.Embeddings, lt.ShardedEmbeddings, lt.Plan, lt.PowerSGD):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            if not name.startswith("_") and method.__module__.startswith("longtail"):
                yield f"{kind.__name__}.{name}{outline(method)}"


def test_the_public_surface_is_pinned():
    """Lines may be added to the list, and arguments with defaults to their ends. Nothing may go."""
    assert (
        list(public_surface()) == (ROOT / "tests" / "public_surface.txt").read_text().splitlines()
    )
