"""A converted model's tables are one module, so no part of the model can stand for its own."""

from torch import nn

from longtail.core.errors import InputError

BINDINGS = "_longtail_bindings"
"""The attribute in which a module lists its converted weights."""


def refuse_part(model: nn.Module, what: str) -> None:
    modules = set(model.modules())
    tables = {own.weight.table for module in modules for own in vars(module).get(BINDINGS, ())}
    for embeddings in {table.embeddings for table in tables}:
        count = sum(table.embeddings is embeddings for table in tables)
        if embeddings not in modules or count < len(embeddings.tables):
            raise InputError(
                f"{what} is only a part of a converted model, whose tables go together. Give "
                "the whole model, or convert each part by itself."
            )
