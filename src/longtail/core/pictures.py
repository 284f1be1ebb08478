"""What every picture needs of matplotlib, which is optional."""

from typing import TYPE_CHECKING

from longtail.core.printing import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_TEXT = 40


def new_figure(width: float, height: float) -> "Figure":
    # Not through pyplot, which would pick a backend for the user's process and keep the figure.
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def as_text(name: str) -> str:
    """A user's name, short, and with no dollar sign that would begin a formula."""
    name = printable(name)
    name = name if len(name) <= _LONGEST_TEXT else f"{name[: _LONGEST_TEXT - 3]}..."
    return name.replace("$", r"\$")
