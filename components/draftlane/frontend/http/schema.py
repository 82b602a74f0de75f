"""The types from which every route's request body is built."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
"""Otherwise a million wrong items would make a million errors."""
Object = dict[str, Any]
Share = Annotated[float, Field(ge=0, le=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
