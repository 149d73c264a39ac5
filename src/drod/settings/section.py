"""The base of every group of settings, and the value types that they share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_booleans)]
Number = Annotated[float, BeforeValidator(_refuse_booleans)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_refuse_booleans)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_refuse_booleans)]
Positive = Annotated[float, Field(gt=0, le=1e30), BeforeValidator(_refuse_booleans)]
NonNegative = Annotated[float, Field(ge=0, le=1e30), BeforeValidator(_refuse_booleans)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_refuse_booleans)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_booleans)]
