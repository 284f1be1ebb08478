"""The flags. Those of settings come from `Config`, and are `None` unless they are given."""

from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from longtail.cli.terminal import say
from longtail.core.settings import Flag, flag_of
from longtail.data.formats.names import separated
from longtail.training.config import Config

Command = TypeVar("Command", bound=Callable[..., None])

_TYPES: dict[str, Any] = {
    "": bool,
    "N": int,
    "LINE": int,
    "STEPS": int,
    "X": float,
    "SECONDS": float,
}
_TYPES |= {"COLUMNS": list[str], "LABELS": list[str], "FILE": list[str], "FILE[:KEY]": list[str]}
_SETTINGS = {
    field.name: flag
    for field in fields(Config)
    for flag in getattr(field.type, "__metadata__", ())
    if isinstance(flag, Flag)
}

_FILES = "CSV, Parquet, JSON lines or Arrow files: paths, folders, globs or URLs."
Files = Annotated[list[str], Argument(metavar="FILE...", help=_FILES, show_default=False)]
OptionalFiles = Annotated[
    list[str] | None, Argument(metavar="FILE...", help=_FILES, show_default=False)
]
Run = Annotated[Path, Argument(metavar="RUN", help="A run or an export.", show_default=False)]
Json = Annotated[bool, Option("--json", metavar="", help="Print the result as JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", metavar="", help="Replace a run that --out already holds.")
]
Resume = Annotated[
    bool, Option("--resume", metavar="", help="Go on from the checkpoint that --out holds.")
]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="Settings in TOML. Flags override them.")
]
Newer = Annotated[
    list[str] | None,
    Option(metavar="FILE[:KEY]", help="Newer rows for a join of the run's. May be repeated."),
]
Device = Annotated[str, Option(metavar="NAME", help="For the network: cpu, cuda or cuda:N.")]
Model = Annotated[
    str | None, Option(metavar="MODULE:CLASS", help="The run's network, if it is your own.")
]


class NoticingRepeats(TyperCommand):
    """Typer keeps the last value of a repeated flag, and would drop the others in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [own for own in self.params if isinstance(own, TyperOption)]
        single = [own for own in options if not (own.multiple or own.is_flag)]
        for option in single:
            option.multiple = True
        collecting = self.make_parser(ctx)
        for option in single:
            option.multiple = False
        given = collecting.parse_args(args=list(args))[0]
        for option in single:
            *earlier, last = given.get(str(option.name)) or [None]
            flag = option.opts[0]
            if dropped := ", ".join(repr(own) for own in dict.fromkeys(earlier) if own != last):
                say(f"Warning: {flag} is repeated, so {last!r} is used and {dropped} is dropped.")
        return super().parse_args(ctx, args)


def taking(*panels: str) -> Callable[[Command], Command]:
    """Gives a command the flags of these panels, or of all, in place of its `**given`."""

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        chosen = [
            name for name, flag in _SETTINGS.items() if flag.panel in (panels or [flag.panel])
        ]
        own += [_parameter(name) for name in chosen]
        vars(command)["__signature__"] = Signature(own)
        return command

    return decorate


def _parameter(name: str) -> Parameter:
    flag, text = _SETTINGS[name], _SETTINGS[name].help
    default = flag.default or getattr(Config, name)
    if flag.metavar and default not in (None, ()):
        text += (
            f" Default: {','.join(map(str, default)) if isinstance(default, tuple) else default}."
        )
    option = Option(
        flag_of(name),
        metavar=flag.metavar,
        help=text,
        rich_help_panel=flag.panel,
        show_default=False,
    )
    kind = Annotated[_TYPES.get(flag.metavar, str) | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)


def config_of(path: Path | None = None, resume: bool = False, **arguments: Any) -> Config:
    """The config that a command's arguments give, over that of its `--config`."""
    given = {name: value for name, value in arguments.items() if value not in (None, [], ())}
    for name in given.keys() & _SETTINGS:
        if _SETTINGS[name].metavar == "COLUMNS":
            given[name] = separated(given[name])
        elif _SETTINGS[name].metavar == "LABELS" and len(set(given[name])) == 1:
            given[name] = given[name][0]  # only the files can say whether its commas part names
        elif _SETTINGS[name].metavar == "WIDTHS":
            given[name] = [int(w) if w.isdecimal() else w for w in separated([given[name]])]
    if resume and "out" in given and not (path or "files" in given):
        from longtail.training.resuming import saved_config

        return saved_config(given["out"], **given)
    return Config.load(path, **given) if path else Config(**given)
