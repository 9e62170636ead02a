"""A JSON Schema of the installed Ray's Serve config, with our options, for editors."""

import warnings
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from serve_ext._core.settings import KEY, SECTIONS, FunctionSettings
from serve_ext._ray import schema as ray_schema

Json = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"
_REFERENCE = "#/definitions/{model}"
_PLACEHOLDER = {"type": "string", "pattern": r"\$[{(A-Za-z_]"}
_NUMBER_IN_QUOTES = {"type": "string", "pattern": r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$"}


class _Generator(GenerateJsonSchema):
    """A function or class is named by a string in YAML, so it adds nothing to a union."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
        return {"type": "string"}


def build() -> Json:
    schema, definitions = ray_schema.load(), dict[str, Json]()
    for name, section in schema.sections.items():
        if model := ray_schema.MODELS.get(name):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                own = model.model_json_schema(ref_template=_REFERENCE, schema_generator=_Generator)
            definitions |= {
                key: each for key, each in own.get("$defs", {}).items() if "enum" in each
            }
            properties = {
                key: _property(key, given, section.children.get(key), section.defaults)
                for key, given in own["properties"].items()
                if key in section.keys
            }
            definitions[name] = _closed(properties) | {"required": own.get("required", [])}

    # Its other keys are those of plugins, unless they are Serve's own.
    own_keys = schema.sections["runtime_env"].keys
    serves = {key for section in schema.sections.values() for key in section.keys} - own_keys
    variables = {"type": ["object", "null"], "additionalProperties": {"type": "string"}}
    definitions["runtime_env"] = {
        "type": "object",
        "properties": {key: {} for key in sorted(own_keys)} | {"env_vars": _or_later(variables)},
        "propertyNames": {"not": {"enum": sorted(serves)}},
    }
    ours = {name: _options(model) for name, model in SECTIONS.items()}
    definitions[FunctionSettings.__name__] = _options(FunctionSettings, nullable=False)
    kwargs = {"type": "object", "properties": {KEY: _closed(ours, nullable=True)}}
    definitions["request_router_config"]["properties"]["request_router_kwargs"] = _or_later(kwargs)
    # Ray's model takes any string, and checks it later.
    counts = definitions["deployment"]["properties"]["num_replicas"]["anyOf"]
    counts[counts.index({"type": "string"})] = {"const": "auto"}
    return {
        "$schema": _DRAFT,
        "title": f"Ray Serve config (Ray {schema.ray_version})",
        **definitions.pop("config"),
        "patternProperties": {"^x-": {}},
        "definitions": definitions,
    }


def _property(key: str, given: Json, child: str | None, defaults: Any) -> Json:
    notes = {"description": given["description"]} if "description" in given else {}
    notes |= {"default": defaults[key]} if key in defaults else {}
    value = {
        name: each
        for name, each in given.items()
        if name not in ("title", "description", "default")
    }
    forms = value.pop("anyOf", None) or [value]
    if child:
        section: Json = {"$ref": _REFERENCE.format(model=child)}
        section = {"type": "array", "items": section} if key in ray_schema.LISTS else section
        forms = [section, *(each for each in forms if each == {"type": "null"})]
    elif any(each.get("type") in ("integer", "number") for each in forms):
        forms = [*forms, _NUMBER_IN_QUOTES]
    return notes | (value if "anyOf" in given else {}) | _or_later(*forms)


def _options(model: Any, nullable: bool = True) -> Json:
    options = model.model_json_schema(ref_template=_REFERENCE)["properties"]
    return _closed({key: _option(each) for key, each in options.items()}, nullable)


def _option(given: Json) -> Json:
    notes = {"description": f"Use {given['description']}.", "default": given["default"]}
    return notes | _or_later({key: given[key] for key in given if key not in (*notes, "title")})


def _or_later(*forms: Json) -> Json:
    """A value may be filled in after the file is written."""
    return {"anyOf": [*forms, _PLACEHOLDER]}


def _closed(properties: Json, nullable: bool = False) -> Json:
    kind = ["object", "null"] if nullable else "object"
    return {"type": kind, "properties": properties, "additionalProperties": False}
