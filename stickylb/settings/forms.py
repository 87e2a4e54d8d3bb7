"""The forms that a value may take in a file: how each is read, written and shown to an editor."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from stickylb.settings import values
from stickylb.settings.spelling import suggest

Json = dict[str, Any]


def _strings(pattern: str) -> Json:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def _words(*words: str) -> list[Json]:
    """Words to offer as completions, which are also good in any letter case."""
    any_case = re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", "|".join(words).lower())
    return [{"enum": list(words)}, _strings(any_case)]


def _any_scalar() -> list[Json]:
    return [{"type": ["string", "number", "boolean"]}]


def _as_it_is(value: object) -> object:
    return value


class Scalar:
    """One value.

    `parse` reads its text, `write` spells a default as a file would, and `shapes` gives the JSON
    Schemas of what an editor should accept. That is a function so that workers, which load these
    forms and never use them, do not pay to work the schemas out.
    """

    def __init__(
        self,
        parse: Callable[[str], Any],
        shapes: Callable[[], list[Json]] = _any_scalar,
        *,
        write: Callable[[Any], object] = _as_it_is,
        strip: bool = True,
    ) -> None:
        self.parse, self.shapes, self.write, self.strip = parse, shapes, write, strip

    def read(self, value: object) -> Any:
        if value is None:
            raise ValueError("is empty; give it a value or remove it")
        if isinstance(value, list | dict):
            raise ValueError("takes one value; put it in quotes if it has [ ], { } or a colon")
        return self.parse(str(value).strip() if self.strip else str(value))


class HeaderValue(Scalar):
    """Text, or `{from: SOURCE}`, in which case the value is `computed(SOURCE)`."""

    def __init__(self, source: Scalar, computed: Callable[[Any], object]) -> None:
        def shapes() -> list[Json]:
            keys = {"properties": {"from": {"anyOf": source.shapes()}}, "required": ["from"]}
            return [*_any_scalar(), {"type": "object", **keys, "additionalProperties": False}]

        super().__init__(values.header_value, shapes)
        self._source, self._computed = source, computed

    def read(self, value: object) -> Any:
        if not isinstance(value, dict):
            return super().read(value)
        if list(value) != ["from"] or not value["from"]:
            raise ValueError(
                "takes text or a source, such as {from: client}; put text in quotes if it has { }"
            )
        return self._computed(self._source.read(value["from"]))


class OneOrMore(NamedTuple):
    """A list. A lone item may stand for it, as may comma-separated text if `commas` is set."""

    item: Scalar | type
    commas: bool = False

    def read(self, value: object) -> object:
        if self.commas and isinstance(value, str):
            return [item.strip() for item in value.split(",") if item.strip()]
        return value if isinstance(value, list) else [value]

    def write(self, items: tuple[object, ...]) -> object:
        written = [self.item.write(i) if isinstance(self.item, Scalar) else i for i in items]
        return written[0] if len(written) == 1 else written


class Pairs(NamedTuple):
    """A mapping whose names the file chooses. A name may have no value."""

    name: Scalar
    value: Scalar | type


Form = Scalar | OneOrMore | Pairs | type  # a class stands for a section of keys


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
    return Scalar(read, lambda: [shape, _strings(values.NUMBER)])


def above(low: int, high: int) -> Scalar:
    def read(text: str) -> float:
        if not re.fullmatch(values.NUMBER, text) or not low < float(text) <= high:
            raise ValueError(f"must be a number above {low} and at most {high}")
        return float(text)

    shape = {"type": "number", "exclusiveMinimum": low, "maximum": high}
    return Scalar(read, lambda: [shape, _strings(values.NUMBER)], write=values.write_number)


def duration(low: str, high: str) -> Scalar:
    def shapes() -> list[Json]:
        bounds = {"minimum": values.duration(low), "maximum": values.duration(high)}
        return [{"type": "number", **bounds}, _strings(f"{values.DURATION}|{values.NUMBER}")]

    return Scalar(_bounded(values.duration, low, high), shapes, write=values.write_duration)


def size(low: str, high: str) -> Scalar:
    def shapes() -> list[Json]:
        bounds = {"minimum": values.size(low), "maximum": values.size(high)}
        return [{"type": "integer", **bounds}, _strings(f"{values.SIZE}|{values.NUMBER}")]

    return Scalar(_bounded(values.size, low, high), shapes, write=values.write_size)


def text_only(parse: Callable[[str], Any]) -> Scalar:
    """A value that is never a number or a boolean."""
    return Scalar(parse, lambda: [{"type": "string"}])


def choice(*words: str) -> Scalar:
    spellings = {word.lower(): word for word in words}

    def read(text: str) -> str:
        if text.lower() not in spellings:
            raise ValueError(f"unknown value; {suggest(text, words)}")
        return spellings[text.lower()]

    return Scalar(read, lambda: _words(*words))


def matching(pattern: str, mend: str, spell: Callable[[str], str] = str) -> Scalar:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(mend)
        return spell(text)

    return Scalar(read, lambda: [_strings(pattern), {"type": "number"}])


def _or_none(
    form: Scalar, words: tuple[str, ...], *shapes: Json, written: str | None = None
) -> Scalar:
    def read(text: str) -> Any:
        try:
            return None if text.lower() in words else form.parse(text)
        except ValueError as error:
            message = str(error)
            raise ValueError(message if "?" in message else f"{message}, or {words[0]}") from None

    def write(value: object) -> object:
        return written if value is None else form.write(value)

    return Scalar(read, lambda: [*form.shapes(), *_words(*words), *shapes], write=write)


def or_off(form: Scalar) -> Scalar:
    return _or_none(form, ("off", "false", "no", "null"), {"const": False})


def or_auto(form: Scalar) -> Scalar:
    return _or_none(form, ("auto",), written="auto")


BOOLEAN = Scalar(
    values.boolean, lambda: [{"type": "boolean"}, *_words(*values.TRUE, *values.FALSE)]
)
STRIPPED_PREFIX = Scalar(values.stripped_prefix, lambda: [*BOOLEAN.shapes(), _strings("/.*")])
NAME = Scalar(values.name, strip=False)
FILE_PATH = matching(r"[^\x00-\x1f]+", "a path has no control characters")
POOL_NAME = matching(values.POOL_NAME, "a pool's name is 1 to 64 letters, digits, _ - or .")
