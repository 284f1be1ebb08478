"""The names, arguments and flags that programs rely on stay as they are."""

import inspect
import re
from collections import Counter
from pathlib import Path

import typer

import longtail as lt
from longtail import models, training
from longtail.cli.commands import app

BETWEEN_PACKAGES = {
    *("local_shards", "live_weights", "new_switch", "rows_of", "pool_bags", "has_pending"),
    *("streamed", "stand_behind_model"),
}


def outline(function):
    """The arguments' names, kinds, order and defaults, which programs rely on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def library():
    modules = {"": lt, "rules.": lt.rules, "optim.": lt.optim}
    for prefix, module in (modules | {"models.": models, "training.": training}).items():
        for name in sorted(module.__all__):
            value = getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            yield prefix + name + (outline(value) if callable(value) and not is_error else "")
    for kind in (lt.Ids, lt.Embeddings, lt.ShardedEmbeddings, lt.Plan, lt.PowerSGD):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            is_ours = not name.startswith("_") and method.__module__.startswith("longtail")
            if is_ours and name not in BETWEEN_PACKAGES:
                yield f"{kind.__name__}.{name}{outline(method)}"
    for method in (models.Model.forward, training.Predictor.predict, training.Predictor.rank):
        yield method.__qualname__ + outline(method)


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        spellings = [word for own in command.params for word in own.opts + own.secondary_opts]
        arguments = [word.upper() for word in spellings if not word.startswith("-")]
        defaults = {own.opts[0]: f"={own.default}" for own in command.params if own.default}
        flags = sorted(word + defaults.get(word, "") for word in spellings if word.startswith("-"))
        yield " ".join(["longtail", name, *arguments, *flags])


def test_the_public_surface_is_pinned():
    """Lines and flags may be added, and arguments with defaults at the ends. Nothing may go."""
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert [*library(), *commands()] == pinned


def test_no_class_name_means_two_things():
    sources = Path(lt.__file__).parent.rglob("*.py")
    found = (re.findall(r"^class ([A-Z]\w*)", path.read_text("utf-8"), re.M) for path in sources)
    counts = Counter(name for names in found for name in names)
    assert [name for name, count in counts.items() if count > 1] == []
