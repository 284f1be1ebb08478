"""The `longtail` command: arguments in, tables and progress out."""

import os
import sys


def main() -> None:
    try:
        from longtail.training.stopping import catching_signals

        with catching_signals() as stop:
            try:
                _run()
            finally:
                if stop.number:  # Typer would give Ctrl-C's code for SIGTERM too.
                    sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(130)


def _run() -> None:
    from longtail.cli.commands import app
    from longtail.cli.terminal import say
    from longtail.core.errors import LongtailError

    try:
        app(prog_name="longtail")
    except LongtailError as error:
        say(f"Error: {error}")
    except MemoryError:
        say("Error: out of memory. Lower --dim or --batch-size, or bound the tables with --memory.")
    except OSError as error:
        where = (
            f": {os.fsdecode(error.filename)}" if isinstance(error.filename, str | bytes) else ""
        )
        say(f"Error: {error.strerror or error}{where}")
    sys.exit(1)
