"""Keeps the validation of vLLM's request models from stalling other requests.

Pydantic holds the GIL until it is done, and makes an error for every wrong item in every branch of a union.
For a body within the limits that is seconds, or gigabytes.
"""

from typing import Any

from pydantic_core import SchemaValidator, core_schema

_ITEMS = {"list": "items_schema", "dict": "values_schema"}
_QUICK = ("any", "bool", "int", "float", "str", "literal")
_NOT_SCHEMAS = ("default", "metadata", "serialization")


def bound_validator(model: Any) -> None:
    """The model then stops at a collection's first wrong item, and lets other threads run between items."""
    model.model_rebuild()  # OpenAI's are built on first use.
    # The prebuilt validators of the models within would replace their changed schemas.
    model.__pydantic_validator__ = SchemaValidator(
        _bounded(model.__pydantic_core_schema__), _use_prebuilt=False
    )


def _bounded(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return type(schema)(map(_bounded, schema))
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # Fields by name, or a union's branches by tag.
        return {name: _bounded(value) for name, value in schema.items()}
    schema = {key: value if key in _NOT_SCHEMAS else _bounded(value) for key, value in schema.items()}
    items = _ITEMS.get(schema["type"])
    if items in schema:
        schema["fail_fast"] = True
        if schema[items]["type"] not in _QUICK:
            schema[items] = core_schema.no_info_before_validator_function(_let_threads_run, schema[items])
    return schema


def _let_threads_run(item: Any) -> Any:
    """The interpreter switches threads only in Python code."""
    return item
