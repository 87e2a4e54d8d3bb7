"""A setting is declared once, by its field."""

import subprocess
import sys
from typing import Annotated, Literal

import pytest
from msgspec.structs import fields
from pydantic import ValidationError

from stickylb.config import models
from stickylb.config.sections import Section
from stickylb.settings import Backend, Discovery, Value
from stickylb.settings.forms import duration, or_off, size


class Queue(Value, frozen=True):
    timeout: Annotated[float, duration("1s", "1h"), "How long to wait."] = 30.0
    order: Annotated[Literal["oldest", "newest"], "Who is served first."] = "oldest"


class Shop(Value, frozen=True):
    open: Annotated[bool, "Whether it serves."] = True
    parcel: Annotated[int | None, or_off(size("1B", "1GiB")), "The largest."] = 2048
    queue: Annotated[Queue, "Those who wait."] = Queue()
    takings: int = 0


class ShopSection(Section):
    shares = (Shop,)


def test_a_described_field_is_a_key_and_another_is_not():
    defaults = {name: key.default for name, key in ShopSection.keys().items()}
    assert defaults == {"open": True, "parcel": "2KiB", "queue": {}}


def test_what_a_file_sets_goes_over_a_value_key_by_key():
    section = models.read(ShopSection, {"open": "no", "parcel": "off", "queue": {"timeout": "1m"}})
    inherited = Shop(queue=Queue(order="newest"), takings=3)
    assert section.over(inherited) == Shop(False, None, Queue(60, "newest"), 3)


def test_a_literal_is_the_choice_of_its_words():
    with pytest.raises(ValidationError, match="did you mean newest"):
        models.read(ShopSection, {"queue": {"order": "newst"}})


def test_a_dns_entry_has_the_defaults_of_a_backend():
    one, found = ({f.name: f.default for f in fields(kind)} for kind in (Backend, Discovery))
    both = one.keys() & found.keys()
    assert {name: one[name] for name in both} == {name: found[name] for name in both}


def test_the_settings_load_nothing_that_reads_a_file():
    program = "import sys, stickylb.settings; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"pydantic", "pydantic_core", "ruamel", "click", "rich", "stickylb.config"} & {
        *loaded
    }
