"""The forms that a value may take, each both a parser for pydantic and a JSON Schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic import GetJsonSchemaHandler as JsonHandler
from pydantic_core import CoreSchema, core_schema

from stickylb.config import values
from stickylb.config.faults import closest, suggest

Json = dict[str, Any]


def _strings(pattern: str) -> Json:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def _words(*words: str) -> list[Json]:
    """Words to offer as completions, which are also good in any letter case."""
    any_case = re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", "|".join(words))
    return [{"enum": list(words)}, _strings(any_case)]


class Scalar:
    """One value: `parse` reads its text, and `shapes` are what an editor should accept."""

    def __init__(self, parse: Callable[[str], Any], *shapes: Json, strip: bool = True) -> None:
        self.parse, self.strip = parse, strip
        self.shapes = shapes or ({"type": ["string", "number", "boolean"]},)

    def read(self, value: object) -> Any:
        if value is None:
            raise ValueError("is empty; give it a value or remove it")
        if isinstance(value, list | dict):
            raise ValueError("takes one value; put it in quotes if it has [ ], { } or a colon")
        return self.parse(str(value).strip() if self.strip else str(value))

    def __get_pydantic_core_schema__(self, source: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: JsonHandler) -> Json:
        return {"anyOf": [*self.shapes, {"type": "string", "pattern": r"\$\{"}]}


@dataclass(frozen=True)
class OneOrMore:
    """A list, for which a lone item may stand or, with `commas`, one text of several."""

    commas: bool = False

    def read(self, value: object) -> object:
        if self.commas and isinstance(value, str):
            return [item.strip() for item in value.split(",") if item.strip()]
        return value if isinstance(value, list) else [value]

    def __get_pydantic_core_schema__(self, source: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.read, inner(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: JsonHandler) -> Json:
        array = handler(schema)
        return {"anyOf": [array, array["items"], *([_strings(".*,.*")] if self.commas else [])]}


def _bounded(parse: Callable[[str], float], low: str, high: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not parse(low) <= (value := parse(text)) <= parse(high):
            raise ValueError(f"must be from {low} to {high}")
        return value

    return read


def whole(low: int, high: int) -> Scalar:
    def read(text: str) -> int:
        value = float(text) if re.fullmatch(values.NUMBER, text) else None
        if value is None or not value.is_integer() or not low <= value <= high:
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(value)

    shape = {"type": "integer", "minimum": low, "maximum": high}
    return Scalar(read, shape, _strings(values.NUMBER))


def positive(high: int) -> Scalar:
    def read(text: str) -> float:
        if not re.fullmatch(values.NUMBER, text) or not 0 < float(text) <= high:
            raise ValueError(f"must be a number above 0 and at most {high}")
        return float(text)

    shape = {"type": "number", "exclusiveMinimum": 0, "maximum": high}
    return Scalar(read, shape, _strings(values.NUMBER))


def duration(low: str, high: str) -> Scalar:
    shape = {"type": "number", "minimum": values.duration(low), "maximum": values.duration(high)}
    written = _strings(f"{values.DURATION}|{values.NUMBER}")
    return Scalar(_bounded(values.duration, low, high), shape, written)


def size(low: str, high: str) -> Scalar:
    shape = {"type": "integer", "minimum": values.size(low), "maximum": values.size(high)}
    written = _strings(f"{values.SIZE}|{values.NUMBER}")
    return Scalar(_bounded(values.size, low, high), shape, written)


def choice(*words: str) -> Scalar:
    def read(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"unknown value; {suggest(text, words)}")
        return text.lower()

    return Scalar(read, *_words(*words))


def matching(pattern: str, mend: str, spell: Callable[[str], str] = str) -> Scalar:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(mend)
        return spell(text)

    return Scalar(read, _strings(pattern), {"type": "number"})


def _or_none(form: Scalar, words: tuple[str, ...], *shapes: Json) -> Scalar:
    def read(text: str) -> Any:
        try:
            return None if text.lower() in words else form.parse(text)
        except ValueError as error:
            message = str(error)
            raise ValueError(message if "?" in message else f"{message}, or {words[0]}") from None

    return Scalar(read, *form.shapes, *_words(*words), *shapes)


def or_off(form: Scalar) -> Scalar:
    return _or_none(form, ("off", "false", "no", "null"), {"const": False})


def or_auto(form: Scalar) -> Scalar:
    return _or_none(form, ("auto",))


BOOLEAN = Scalar(values.boolean, {"type": "boolean"}, *_words(*values.TRUE, *values.FALSE))


def key(default: object, description: str) -> Any:
    """A key of a section, with its default as a file would give it, or `...` if it has none."""
    return Field(default, description=description, validate_default=True)


class Section(BaseModel):
    """A mapping with fixed keys. A key with no value is as good as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    short_form: ClassVar[str | None] = None  # the key that a bare value stands for

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, data: object) -> Json:
        fields = cls.model_fields
        if data in (None, ""):
            data = {}
        elif cls.short_form and isinstance(data, str):
            data = {cls.short_form: data}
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
            for name, field in cls.model_fields.items()
            if unknown in getattr(field.annotation, "model_fields", ())
        ]
        if homes and not closest(unknown, cls.model_fields):
            return f"indent it under {' or '.join(homes)}"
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
        if cls.short_form:
            section["type"] = ["object", "string", "integer"]
        return reference

    def given(self) -> Json:
        """The keys that the file sets."""
        return {name: value for name, value in self if name in self.model_fields_set}
