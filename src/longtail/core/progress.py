"""How long jobs say what they are doing."""


class Progress:
    """Says nothing. The command passes a subclass that draws on the terminal."""

    def start(self, task: str) -> None:
        """A task begins, and the one before it has ended."""

    def update(self, share: float, rows: int) -> None:
        """So much of the task is done."""

    def note(self, message: str) -> None:
        """Something that should stay in view."""
