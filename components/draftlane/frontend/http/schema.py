"""The types from which every route's request body is built."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, model_validator

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
"""Otherwise a million wrong items would make a million errors."""
FAIL_FAST = GetPydanticSchema(lambda source, handler: {**handler(source), "fail_fast": True})
"""The same for a dict, where `Field` does not offer it."""
Object = dict[str, Any]
Share = Annotated[float, Field(ge=0, le=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, sent: Any) -> Any:
        """That is enough to refuse the request. An error for each of 200,000 would take seconds."""
        fields = cls.model_fields
        if cls.model_config["extra"] != "forbid" or not isinstance(sent, dict) or len(sent) <= len(fields):
            return sent
        known = {field.alias or name for name, field in fields.items()}
        unknown = next(name for name in sent if name not in known)
        return {name: sent[name] for name in (*known, unknown) if name in sent}
