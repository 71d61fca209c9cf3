"""The stored keys of manifests, declared apart from the Python names that they map to.

Fingerprints are computed from these keys, so renaming an attribute changes no file. Declare a new
key as `optional`: it is omitted while it has its default, and older fingerprints stay valid.
"""

import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any

from tipray.core.errors import TiprayError
from tipray.core.options import BoxOptions, Evidence, ModelSpec
from tipray.data.content_hash import HASH_OF_INPUTS, HASH_OF_OUTPUTS
from tipray.data.model_metadata import ModelMetadata

# Pydantic core schemas, as literals: only validation then needs to import pydantic.
type CoreSchema = dict[str, Any]
ANY: CoreSchema = {"type": "any"}
BOOLEAN: CoreSchema = {"type": "bool", "strict": True}
INTEGER: CoreSchema = {"type": "int", "strict": True}
COUNT: CoreSchema = INTEGER | {"ge": 0}
FLOAT: CoreSchema = {"type": "float", "strict": True}
STRING: CoreSchema = {"type": "str", "strict": True}


def nullable(schema: CoreSchema) -> CoreSchema:
    return {"type": "nullable", "schema": schema}


def one_of(*values: str) -> CoreSchema:
    return {"type": "literal", "expected": list(values)}


def tuple_of(schema: CoreSchema) -> CoreSchema:
    return {"type": "tuple", "items_schema": [schema], "variadic_item_index": 0}


def mapping_of(schema: CoreSchema) -> CoreSchema:
    return {"type": "dict", "keys_schema": STRING, "values_schema": schema}


@dataclass(frozen=True)
class Key:
    """The JSON key `name`, which stores the dataclass field `attribute`."""

    name: str
    attribute: str
    schema: CoreSchema | Schema[Any]
    optional: bool = False
    nullable: bool = False


class Schema[Value]:
    """Convert between the dataclass `value_type` and a JSON object with `keys`."""

    def __init__(self, value_type: type[Value], *keys: Key) -> None:
        self.value_type, self.keys = value_type, keys

    def dump(self, value: Value) -> dict[str, Any]:
        """Return the JSON object that stores `value`."""
        defaults = {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for field in fields(self.value_type)  # type: ignore[arg-type]
        }
        content = {}
        for key in self.keys:
            item = getattr(value, key.attribute)
            if key.optional and item == defaults.get(key.attribute, MISSING):
                continue
            if isinstance(key.schema, Schema) and item is not None:
                item = key.schema.dump(item)
            content[key.name] = os.fspath(item) if isinstance(item, os.PathLike) else item
        return content

    def construct(self, content: Mapping[str, Any]) -> Value:
        """Return the value that `dump` stored as `content`, without validation."""
        values = {}
        for key in self.keys:
            if key.name in content or not key.optional:
                item = content[key.name]
                if isinstance(key.schema, Schema):
                    item = item and key.schema.construct(item)
                elif key.schema["type"] == "tuple" and item is not None:
                    item = tuple(item)
                values[key.attribute] = item
        return self.value_type(**values)

    def validate(self, content: Mapping[str, Any], file: object) -> Value:
        """Validate `content`, which was read from `file`, and return the value that it stores."""
        from pydantic_core import ValidationError

        try:
            return self._validator.validate_python(content)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            problem = f"key {key!r}: {first['msg'].lower()}, got {first['input']!r:.60}"
            if first["type"] == "missing":
                problem = f"key {key!r} is missing"
        except TiprayError as error:
            problem = str(error)
        raise TiprayError(f"{file} is damaged: {problem}")

    @cached_property
    def _validator(self) -> Any:
        from pydantic_core import SchemaValidator

        return SchemaValidator(self._build_core_schema())

    def _build_core_schema(self) -> CoreSchema:
        stored_fields = {}
        for key in self.keys:
            schema = (
                key.schema._build_core_schema() if isinstance(key.schema, Schema) else key.schema
            )
            stored_fields[key.attribute] = {
                "type": "typed-dict-field",
                "schema": nullable(schema) if key.nullable else schema,
                "validation_alias": key.name,
                "required": not key.optional,
            }
        return {
            "type": "function-after",
            "function": {"type": "no-info", "function": lambda values: self.value_type(**values)},
            "schema": {"type": "typed-dict", "fields": stored_fields},
        }


# From Python, `classes`, `mean` and `std` may be sequences as well as strings.
MODEL_SPEC = Schema(
    ModelSpec,
    Key("model", "model", STRING, nullable=True),
    Key("weights", "weights", STRING, nullable=True),
    Key("classes", "classes", ANY),
    Key("image_size", "image_size", ANY),
    Key("mean", "mean", ANY),
    Key("std", "std", ANY),
    Key("feature_layer", "feature_layer", STRING, nullable=True),
)
EVIDENCE = Schema(
    Evidence,
    Key("feature_dims", "feature_dims", COUNT, nullable=True),
    Key("layers", "layers", ANY),
    Key("views", "views", {"type": "bool"}),
    Key("second_opinion", "second_opinion", STRING, nullable=True),
    Key("adapt_batch_norm", "adapt_batch_norm", {"type": "bool"}, optional=True),
    Key("budget", "budget", FLOAT, optional=True, nullable=True),
)
BOX_OPTIONS = Schema(
    BoxOptions,
    Key("correct_clusters", "correct_clusters", COUNT, nullable=True),
    Key("error_clusters", "error_clusters", COUNT, nullable=True),
    Key("tau", "tau", FLOAT),
    Key("group_errors_by", "group_errors_by", STRING),
    Key("outside", "outside", STRING),
    Key("seed", "seed", COUNT),
)
MODEL_METADATA = Schema(
    ModelMetadata,
    Key("class_count", "class_count", COUNT),
    Key("kind", "kind", STRING),
    Key("classes", "classes", tuple_of(STRING), nullable=True),
    Key("weights", "weights", STRING, nullable=True),
    Key("spec", "spec", MODEL_SPEC),
    Key("evidence", "evidence", EVIDENCE),
    Key("preprocessing", "preprocessing", STRING, optional=True),
    Key("hash_source", "hash_source", one_of(HASH_OF_INPUTS, HASH_OF_OUTPUTS), optional=True),
    Key("training_hashes", "training_hashes", tuple_of(COUNT), optional=True),
)
