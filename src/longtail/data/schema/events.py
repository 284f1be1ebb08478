"""Which columns describe an event's user, and which its item."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import is_list
from longtail.data.schema.columns import Events, Join, Role, Schema
from longtail.data.schema.sample import Sample


def find_events(
    schema: Schema,
    present: Sequence[str],
    parties: tuple[str, str],
    order: str | None,
    sample: Sample,
) -> Events:
    user, item = (names.find(name, present, sample.source.origin) for name in parties)
    if len({user, item, order}) < 3:
        raise InputError("--user, --item and --order-by must each name a column of its own.")
    for name in (user, item):
        if name not in sample.source.names:
            raise InputError(
                f"{name!r} comes from a join. Give --user and --item columns of the log itself."
            )
        if is_list(sample.block.columns[name].type):
            raise InputError(
                f"Column {name!r} holds lists, and an event has one user and one item. Give each "
                "event a row of its own."
            )
    served = joins_of(schema, user) + joins_of(schema, item)
    for join in schema.joins:
        if join not in served or (join.key_kind == "time" and join.key in (user, item)):
            raise InputError(
                f"To recommend, a joined file must describe the users or the items, and "
                f"{join.name!r} does not. Join it on the ids in {user!r} or {item!r}."
            )
    return Events(user, item, order)


def event_roles(
    schema: Schema, present: Sequence[str], given: Mapping[str, Role]
) -> dict[str, Role]:
    """Of the log's own columns. What varies from event to event is unknown when recommending."""
    assert schema.events is not None
    parties = schema.events.user, schema.events.item
    joined = {name for join in schema.joins for name in join.columns}
    own = [name for name in present if name not in joined and name != schema.events.order]
    roles: dict[str, Role] = {name: "id" if name in parties else "ignored" for name in own}
    for name, role in roles.items():
        if given.get(name, role) != role and name in parties:
            raise InputError(f"{name!r} is in --user or --item. Give it no other role.")
        if given.get(name, role) != role:
            raise InputError(
                f"{name!r} is a column of the log, and to recommend only its users, items and "
                "order are read. Put it in a file with a row for each user or item, and --join it."
            )
    return roles


def joins_of(schema: Schema, key: str) -> list[Join]:
    """Those on `key`, and those on what they bring."""
    known, joins = {key}, []
    for join in schema.joins:
        if join.key in known:
            known.update(join.columns)
            joins.append(join)
    return joins


def tower_schema(schema: Schema, key: str) -> Schema:
    """Of `key`, which is the column of users or that of items, and all that it joins."""
    joins = joins_of(schema, key)
    own = {key}.union(*(join.columns for join in joins))
    columns = tuple(column for column in schema.columns if column.name in own)
    return replace(schema, columns=columns, joins=tuple(joins), has_header=True, events=None)


def log_schema(schema: Schema) -> Schema:
    """For reading events with no regard to what they join."""
    joined = {name for join in schema.joins for name in join.columns}
    columns = tuple(column for column in schema.columns if column.name not in joined)
    return replace(schema, columns=columns, joins=())
