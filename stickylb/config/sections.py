"""A section of the file: which keys it has, and how what it says becomes a setting."""

from collections.abc import Iterator, Mapping
from functools import cache
from types import EllipsisType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_origin

from msgspec import UNSET
from msgspec.structs import FieldInfo, fields, replace

from stickylb.settings import Value
from stickylb.settings.forms import BOOLEAN, Form, OneOrMore, Scalar, choice

V = TypeVar("V", bound=Value)
Shares = tuple[type[Value], ...]
Order = tuple[str | EllipsisType, ...]


class Key(NamedTuple):
    default: object  # as a file would write it, or `...` if the key is required
    form: Form
    description: str


def key(default: object, form: Form, description: str) -> Any:
    """Declares a section's own key. On a section that was read, the attribute is its value."""
    return Key(default, form, description)


class Section:
    """A mapping with fixed keys: those that the settings in `shares` declare, and its own.

    The loader reads an own key as an attribute, and applies the shared ones with `over`.
    """

    shares: ClassVar[Shares] = ()
    # The keys as faults and editors list them, where `...` stands for all the others.
    order: ClassVar[Order] = (...,)
    short_form: ClassVar[str | None] = None  # the key that a bare value stands for
    one_of: ClassVar[tuple[str, ...]] = ()  # the keys of which an editor should ask for just one

    def __init__(self, values: Mapping[str, object], given: set[str]) -> None:
        shared = _shared_keys(self.shares)
        self._given = {name: value for name, value in values.items() if name in given}
        vars(self).update({name: value for name, value in values.items() if name not in shared})

    @classmethod
    def keys(cls) -> dict[str, Key]:
        attributes = (each for base in reversed(cls.__mro__) for each in vars(base).items())
        own = {name: value for name, value in attributes if isinstance(value, Key)}
        keys = own | _shared_keys(cls.shares)
        first = {name: keys[name] for name in cls.order if isinstance(name, str)}
        return first | keys if ... in cls.order else first

    def given(self, inner: str | None = None) -> dict[str, Any]:
        """The keys that the file sets here, or in the `inner` section of that name."""
        if inner is None:
            return self._given
        section = self._given.get(inner)
        return section.given() if isinstance(section, Section) else {}

    def over(self, base: V) -> V:
        """`base` with the shared keys that the file sets, key by key within inner sections."""
        shared = _shared_keys(self.shares)
        changes = {
            name: value.over(getattr(base, name)) if isinstance(value, Section) else value
            for name, value in self._given.items()
            if name in shared and name in base.__struct_fields__
        }
        return replace(base, **changes)

    def make(self, kind: type[V]) -> V:
        """A setting that inherits nothing, such as an item of a list."""
        required = {f.name: self._given[f.name] for f in fields(kind) if f.required}
        return self.over(kind(**required))


@cache
def _shared_keys(kinds: Shares) -> dict[str, Key]:
    return {name: key for kind in kinds for name, key in _declared(kind)}


def _declared(kind: type[Value]) -> Iterator[tuple[str, Key]]:
    for field in fields(kind):
        if get_origin(field.type) is Annotated:
            held, *forms, description = get_args(field.type)
            form = forms[0] if forms else _implied_form(held)
            yield field.name, Key(_written_default(field, form), form, description)


def _implied_form(held: Any) -> Form:
    if held is bool:
        return BOOLEAN
    if get_origin(held) is Literal:
        return choice(*get_args(held))
    if isinstance(held, type) and issubclass(held, Value):
        return held
    raise TypeError(f"a key that holds {held} needs a form")


def _written_default(field: FieldInfo, form: Form) -> object:
    if field.required:
        return ...
    if field.default is UNSET:
        return None
    return form.write(field.default) if isinstance(form, Scalar | OneOrMore) else {}
