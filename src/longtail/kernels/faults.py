"""The errors for bad input, worded once for every backend."""

from longtail.core.errors import IdError, InputError, NonFiniteGradientError
from longtail.core.table import Table
from longtail.kernels.routing import UNDECLARED


def bad_offsets() -> InputError:
    return InputError(
        "The offsets of these Ids are not valid. They must start at 0, never decrease, and end "
        "at the number of ids; Ids.from_dict builds them for you."
    )


def bad_id(table: Table, feature: int, id_: int) -> IdError:
    """`feature` is as in a `Reading`."""
    assert table.rows is not None
    asker = "A lookup" if feature == UNDECLARED else f"Feature {list(table.features)[feature]!r}"
    return IdError(
        f"{asker} has the id {id_}, but table {table.name!r} takes ids from 0 to "
        f"{table.rows - 1}. Map the ids into that range, or leave out `rows` so that the table "
        "takes any id."
    )


def non_finite_gradient() -> NonFiniteGradientError:
    return NonFiniteGradientError(
        "The tables' gradient holds NaN or infinity, so it was dropped and no row changed. Lower "
        "the learning rate or look at the inputs; to pass over such steps, set "
        "embeddings.optimizer.on_nonfinite = 'skip'."
    )
