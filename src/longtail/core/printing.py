"""Text for a terminal, which must never obey what users wrote."""

from collections.abc import Sequence

from rich.cells import cell_len


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns are flush left. No cell is wrapped or cut, so lines suit grep."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[at] if at < left else gaps[at] + cell for at, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return lines
