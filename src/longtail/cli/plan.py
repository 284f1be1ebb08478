"""The `plan` subcommand."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longtail.cli import flags
from longtail.cli.terminal import encodable, say


def plan(
    config: Annotated[
        Path,
        Argument(
            metavar="CONFIG.toml",
            help="The cluster, workload and tables; or a saved plan, ending in .json.",
            show_default=False,
        ),
    ],
    json: flags.Json = False,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw memory and time by rank: .png, .svg or .pdf."),
    ] = None,
    everything: Annotated[
        bool, Option("--all", metavar="", help="List every table and rank, however many.")
    ] = False,
    fastest: Annotated[
        bool,
        Option("--fastest", metavar="", help="Give up no time to keep the ranks' memory even."),
    ] = False,
) -> None:
    """Decide how tables are split over a cluster, and show the memory and time that takes."""
    from longtail.core.pictures import require_plotting
    from longtail.planner.config import plan_from_file
    from longtail.planner.report import describe

    if plot is not None:
        require_plotting(plot, "--plot")
    made = plan_from_file(config, fastest)
    if plot is not None:
        made.plot(plot)
        say(f"Wrote {plot}")
    print(encodable(made.to_json() if json else describe(made, everything), sys.stdout))
