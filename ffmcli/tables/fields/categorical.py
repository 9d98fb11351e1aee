"""The field type with one feature for each distinct value."""

from typing import ClassVar

from ffmcli.tables.fields.base import Field


class CategoricalField(Field):
    """A column of categories. It uses the default encoders of `Field`."""

    kind = "categorical"
    roles: ClassVar[tuple[str, ...]] = ("categorical",)
    is_categorical = True

    def format_summary(self) -> str:
        return f"categorical, {self._format_value_count()}"
