"""The `longtail` command: arguments in, tables and progress out."""

import os
import sys

from longtail.core.errors import LongtailError


def main() -> None:
    from longtail.cli.commands import app
    from longtail.cli.terminal import say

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
