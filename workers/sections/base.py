"""The base class of the spec's sections, and the types of their values."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1)]


def as_list(value: Any) -> list[Any]:
    """The items of a key that takes one value or a list of them."""
    return value if isinstance(value, list) else [value]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Two keys that say the same thing in different ways. The first has the default.
    mutually_exclusive: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_exclusive(cls, values: Any) -> Any:
        if not (cls.mutually_exclusive and isinstance(values, dict)):
            return values
        usual, other = cls.mutually_exclusive
        if values.get(other) is None:
            return {key: value for key, value in values.items() if key != usual or value is not None}
        if values.get(usual) is not None:
            raise ValueError(f"sets both {usual} and {other}. Keep one")
        return {**values, usual: None}
