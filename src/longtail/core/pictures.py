"""What every picture needs of matplotlib, which is optional."""

from pathlib import Path
from typing import TYPE_CHECKING

from longtail.core.errors import InputError
from longtail.core.printing import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_LONGEST_TEXT = 40


def require_plotting(path: Path, purpose: str) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"Cannot draw {str(path)!r}; end its name in {', '.join(_FORMATS)}.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise InputError(f"{purpose} needs matplotlib; run `pip install matplotlib`.") from None


def new_figure(width: float, height: float) -> "Figure":
    # Not through pyplot, which would pick a backend for the user's process and keep the figure.
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def as_text(name: str) -> str:
    """A user's name, short, and with no dollar sign that would begin a formula."""
    name = printable(name)
    name = name if len(name) <= _LONGEST_TEXT else f"{name[: _LONGEST_TEXT - 3]}..."
    return name.replace("$", r"\$")
