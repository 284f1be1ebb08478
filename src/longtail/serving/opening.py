"""What the commands over a saved run share: opening it, and the file that they write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from longtail.core.devices import usable_device
from longtail.core.disk import opened_to_write, replacing
from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.formats.location import DataFile
from longtail.data.formats.writing import table_writer
from longtail.data.schema.side_files import SideFiles
from longtail.runs.run import EXTRAS, MANIFEST, unsaved_epoch_warning
from longtail.serving.predictor import Predictor

_BYTES_CHECKED = 1 << 30  # about a second's reading


def opened(run: Path, model: str | None, progress: Progress, device: str = "cpu") -> Predictor:
    predictor = Predictor(run, model, device=usable_device(device))
    if unchecked := predictor.check_tables(_BYTES_CHECKED):
        progress.note(
            f"Too large to check for damage here: {unchecked:,} of the tables. "
            "`longtail inspect --verify` checks them all."
        )
    if warning := unsaved_epoch_warning(run, predictor.run):
        progress.note(warning)
    return predictor


@contextmanager
def writing(
    out: Path, run: Path, files: Sequence[DataFile], sides: Sequence[SideFiles]
) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends a table to `out`, which may be none of the others."""
    read = [*files, *(file for side in sides for file in side.files if isinstance(file, DataFile))]
    local = [Path(file.path) for file in read if file.filesystem is None]
    _check_out(out, [*local, *(run / name for name in (MANIFEST, *EXTRAS))])
    # A device or a pipe cannot be replaced, and a link is written through.
    is_direct = out.exists() and not out.is_file()
    with (
        opened_to_write(out) if is_direct else replacing(out.resolve()) as file,
        table_writer(file, out.name) as write,
    ):
        yield write


def _check_out(out: Path, inputs: Sequence[Path]) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file, such as {out / 'scores.csv'}.")
    if out.suffix == ".safetensors" or (
        out.exists() and any(path.exists() and out.samefile(path) for path in inputs)
    ):
        raise InputError(f"Writing {out} would destroy an input or a model. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
