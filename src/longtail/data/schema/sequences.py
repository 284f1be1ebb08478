"""Ordered lists of ids, such as histories. They are read as lists are, and may share a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.schema.columns import LONGEST_SEQUENCE, Column, Role
from longtail.data.schema.rows import Bags

ROLES_WITH_IDS = "id", "both", "list"


def find_sequences(
    roles: Mapping[str, Role], columns: Sequence[str], origin: str
) -> dict[str, str | None]:
    """For each `COLUMN` or `COLUMN:OTHER`, the column whose table it reads, if not its own."""
    shares: dict[str, str | None] = {}
    for given in (name for name, role in roles.items() if role == "sequence"):
        own, _, other = (given, "", "") if given in columns else given.partition(":")
        own = names.find(own, columns, origin)
        shares[own] = names.find(other, columns, origin) if other else None
    for own, host in shares.items():
        if host and shares.get(host):
            raise InputError(
                f"--sequences {own}:{host} names a column with no table of its own. After the "
                "colon, name the column of ids that they share."
            )
    return shares


def as_sequences(columns: Sequence[Column], shares: Mapping[str, str | None]) -> tuple[Column, ...]:
    for column in columns:
        if column.name in shares.values() and column.role not in ROLES_WITH_IDS:
            raise InputError(
                f"Column {column.name!r} has no table of ids for --sequences to share. Name it "
                "in --sparse, or leave it out of --sequences."
            )
    return tuple(
        replace(own, role="sequence", shares=shares[own.name]) if own.name in shares else own
        for own in columns
    )


def last_ids(bags: Bags) -> Bags:
    lengths = np.diff(bags.offsets)
    if lengths.max(initial=0) <= LONGEST_SEQUENCE:
        return bags
    is_kept = np.repeat(bags.offsets[1:], lengths) - np.arange(len(bags.values)) <= LONGEST_SEQUENCE
    return Bags(bags.values[is_kept], np.append(0, lengths.clip(max=LONGEST_SEQUENCE).cumsum()))
