"""Pydantic's model of each section, which judges a file's values and gives the JSON Schema."""

from dataclasses import dataclass
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    create_model,
    model_validator,
)
from pydantic import GetJsonSchemaHandler as JsonHandler
from pydantic_core import CoreSchema, core_schema

from stickylb.config import schema
from stickylb.config.sections import Key, Section
from stickylb.settings import Limits, Timeouts, Value, values
from stickylb.settings.forms import Form, Json, OneOrMore, Pairs, Scalar
from stickylb.settings.spelling import closest, suggest

_S = TypeVar("_S", bound=Section)
_TITLES = {"File": "stickylb", "Placement": "Ring"}  # where the class's name is not the file's word
_IN_A_POOL, _AT_THE_TOP = "in a pool, or at the top level", "at the top level"
# By section: keys that are often misplaced there, each with where it belongs.
_WIDER = {
    "Pool": {"request_id": _AT_THE_TOP, "allow": "on a route", "strip_prefix": "on a route"},
    "Route": dict.fromkeys(("error_page", "maintenance", "sticky", "queue"), _IN_A_POOL),
    "PoolTimeouts": dict.fromkeys(Timeouts.__struct_fields__, _AT_THE_TOP),
    "RouteTimeouts": dict.fromkeys(Timeouts.__struct_fields__, _AT_THE_TOP)
    | {"connect": _IN_A_POOL},
    "RequestLimits": dict.fromkeys(Limits.__struct_fields__, _AT_THE_TOP),
}


def read(section: type[_S], data: object) -> _S:
    """Raises pydantic's ValidationError if a key or a value is refused."""
    kind: type = section  # mypy does not see that a `type[_S]` can be hashed
    model = _model(kind).model_validate(data)
    return section(dict(model), model.model_fields_set)


def json_schema() -> Json:
    """The JSON Schema of a file, for editors."""
    file = _model(schema.File).model_json_schema()
    file["properties"]["pools"]["propertyNames"] = {"pattern": f"^{values.POOL_NAME}$"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | file


class _Model(BaseModel):
    """A mapping with fixed keys. A key with no value is as good as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    section: ClassVar[type[Section]]

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, data: object) -> Json:
        fields = cls.model_fields
        if data in (None, ""):
            data = {}
        elif cls.section.short_form and isinstance(data, str):
            data = {cls.section.short_form: data}
        if not isinstance(data, dict):
            raise ValueError(f"expected `key: value` pairs, from {', '.join(fields)}")
        spelled: Json = {}
        for name, value in data.items():
            if name not in fields:
                spelled[name] = cls._mend(name)  # pydantic hands this back with its error
            elif value not in (None, ""):
                spelled[name] = value
            elif fields[name].default is None:
                spelled[name] = None  # which undoes an inherited value
        return spelled

    @classmethod
    def _mend(cls, unknown: str) -> str:
        homes = [
            name
            for name, key in cls.section.keys().items()
            if isinstance(key.form, type) and unknown in _model(key.form).model_fields
        ]
        if homes and not closest(unknown, cls.model_fields):
            return f"indent it under {' or '.join(homes)}"
        if unknown in (wider := _WIDER.get(cls.__name__, {})):
            return f"set it {wider[unknown]}"
        return suggest(unknown, cls.model_fields)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: JsonHandler) -> Json:
        reference = handler(schema)
        section = handler.resolve_ref_schema(reference)
        for name, entry in section["properties"].items():
            notes = {note: entry.pop(note) for note in ("description", "default") if note in entry}
            entry.pop("title", None)
            shapes = list(entry.get("anyOf", [entry]))
            if name not in section.get("required", ()) and {"type": "null"} not in shapes:
                shapes.append({"type": "null"})
            section["properties"][name] = notes | {"anyOf": shapes}
        if cls.section.short_form:
            section["type"] = ["object", "string", "integer"]
        if cls.section.one_of:
            section["if"] = {"type": "object"}
            section["then"] = {"oneOf": [{"required": [name]} for name in cls.section.one_of]}
        return reference

    def as_section(self) -> Section:
        return self.section(dict(self), self.model_fields_set)


@cache
def _model(kind: type) -> type[_Model]:
    """The model of a section, or of a setting that declares all of its section's keys."""
    section: type[Section] = (
        kind if issubclass(kind, Section) else type("Plain", (Section,), {"shares": (kind,)})
    )
    fields: dict[str, Any] = {name: _field(key) for name, key in section.keys().items()}
    title = _TITLES.get(kind.__name__, kind.__name__)
    model = create_model(title, __base__=_Model, __doc__=section.__doc__, **fields)
    model.section = section
    return model


def _field(key: Key) -> tuple[Any, Any]:
    annotation = _annotation(key.form) | None if key.default is None else _annotation(key.form)
    return annotation, Field(key.default, description=key.description, validate_default=True)


def _annotation(form: Form) -> Any:
    """The type by which pydantic reads a form."""
    if isinstance(form, Scalar):
        return Annotated[object, _OneValue(form)]
    if isinstance(form, OneOrMore):
        return Annotated[GenericAlias(list, _item(form.item)), _List(form), AfterValidator(tuple)]
    if isinstance(form, Pairs):
        return GenericAlias(dict, (_annotation(form.name), _annotation(form.value) | None))
    return Annotated[_model(form), AfterValidator(_Model.as_section)]


def _item(form: Scalar | type) -> Any:
    """An item of a list inherits nothing, so one that is a plain setting is made at once."""
    if isinstance(form, type) and issubclass(form, Value):
        return Annotated[_annotation(form), AfterValidator(lambda section: section.make(form))]
    return _annotation(form)


@dataclass(frozen=True)
class _OneValue:
    form: Scalar

    def __get_pydantic_core_schema__(self, source: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.form.read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: JsonHandler) -> Json:
        return {"anyOf": [*self.form.shapes(), {"type": "string", "pattern": r"\$\{"}]}


@dataclass(frozen=True)
class _List:
    form: OneOrMore

    def __get_pydantic_core_schema__(self, source: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.form.read, inner(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: JsonHandler) -> Json:
        array = handler(schema)
        text = [{"type": "string", "pattern": "^(?:.*,.*)$"}] if self.form.commas else []
        return {"anyOf": [array, array["items"], *text]}
