"""A YAML file as a tree whose every value knows its key and line.

Scalars stay text, with variables expanded, and the schema gives them their types. So `"8080"`
is as good as `8080`, and a backend named `007` keeps its zeros. No message here quotes a value,
which might be a secret.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from stickylb.config.faults import ConfigError
from stickylb.settings.spelling import closest

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # this and the next two count every use of an alias
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DEPTH = 20

_VARIABLE = re.compile(r"\$\$|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?", re.A)
_CORE_TAG = re.compile(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|value)")
_SYNTAX_MENDS = {  # by what the offending line looks like
    r"^```": "remove the ``` lines",
    r"^\s*\t|[:-] *\t": "use spaces, not tabs",
    r"\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]:": 'put an IPv6 address in quotes: "[::]:8080"',
    r"[\[{,].*\$\{": 'inside [ ] or { }, put a variable in quotes: "${NAME}"',
    r"(?i)[\[{,].*\{key\}": 'inside [ ] or { }, put the path in quotes: "path:/rooms/{key}"',
    r"[:,\[-] *[*@%`]": "put a value that begins with * @ % or ` in quotes",
    r"": "check the indentation, brackets and quotes here and just above",
}


@dataclass
class Node:
    """A place in the file. Indexing never fails, so a fault can also be reported on an absent
    key."""

    key: str
    line: int
    faults: list[tuple[int, str]] = field(repr=False)  # one list for the whole tree
    value: "dict[str, Node] | list[Node] | str | None" = field(default=None, repr=False)
    dropped: bool = False  # it has a fault, and the rest is judged without it
    kept: "list[Node]" = field(default_factory=list, repr=False)  # the items that `plain` gave

    def __getitem__(self, step: str | int) -> "Node":
        if isinstance(step, int):
            return self.kept[step] if self.kept else self  # a lone item stands for a list
        if isinstance(self.value, str):
            return self  # a short form stands for a mapping
        entries = self.value if isinstance(self.value, dict) else {}
        if step in entries:
            return entries[step]
        absent = self.child(step, self.line)
        misspelt = any(node.dropped and closest(key, [step]) for key, node in entries.items())
        absent.dropped = self.dropped or misspelt
        return absent

    def __contains__(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def child(self, key: str, line: int) -> "Node":
        key = re.sub(r"(?s):.+", ":...", key)  # in `{token:abc}`, all of it is the key
        key = key if key.isprintable() else ascii(key)
        return Node(f"{self.key}.{key}" if self.key else key, line, self.faults)

    def fault(self, message: str) -> None:
        self.faults.append((self.line, f"{self.key}: {message}" if self.key else message))

    def drop(self, message: str) -> None:
        self.fault(message)
        self.dropped = True

    @property
    def intact(self) -> bool:
        """Whether nothing here was dropped, so that what seems to be absent really is."""
        below = self.value.values() if isinstance(self.value, dict) else self.value or ()
        return not self.dropped and (isinstance(below, str) or all(n.intact for n in below))

    def plain(self) -> object:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items() if not node.dropped}
        if isinstance(self.value, list):
            self.kept = [node for node in self.value if not node.dropped]
            return [node.plain() for node in self.kept]
        return self.value

    def error(self, file: str | Path) -> ConfigError:
        faults = sorted(dict.fromkeys(self.faults), key=lambda fault: fault[0])
        return ConfigError([f"{file}:{line}: {message}" for line, message in faults])


def read(file: str | Path, environ: Mapping[str, str]) -> Node:
    """The file's top-level mapping. Raises ConfigError if there is none to go on with."""
    root = Node("", 1, [])
    try:
        top = _compose(file, _text(file))
        if not isinstance(top, nodes.MappingNode):
            problem = "the file is empty" if top is None else "expected `key: value` lines"
            raise ConfigError([f"{file}:1: {problem}; start with `backends: [127.0.0.1:9001]`"])
        _Builder(environ).fill(root, top, depth=0)
    except RecursionError:
        raise ConfigError([f"{file}:1: nested too deeply; check the brackets"]) from None
    except OverflowError:
        raise root.error(file) from None
    if root.dropped:
        raise root.error(file)
    return root


def _text(file: str | Path) -> str:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError([f"{file}: larger than 1 MiB; is it the right file?"])
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError([f"{file}: cannot read the file: {error.strerror}"]) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError([f"{file}:{line}: not UTF-8; save the file as UTF-8"]) from None


def _compose(file: str | Path, text: str) -> nodes.Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.composer.warn_double_anchors = False  # the warning would quote the line
    try:
        documents = [top for top in yaml.compose_all(text) if not _is_null(top)]
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"remove the control character U+{error.character:04X}; the file must be UTF-8"
    except MarkedYAMLError as error:
        unfinished = error.context_mark and re.search("scanning|flow", error.context)
        mark = error.context_mark if unfinished else error.problem_mark
        line, source = mark.line + 1, (re.split(r"\r\n?|\n", text)[mark.line :] or [""])[0]
        mend = next(mend for looks, mend in _SYNTAX_MENDS.items() if re.search(looks, source))
        if stray := re.search(r"^[^#\n]*?(?:^|[:-]) *\xa0", text, re.M):
            # YAML reads on past a no-break space, and fails some lines later.
            line = text.count("\n", 0, stray.end()) + 1
            mend = "replace the no-break space (U+00A0) with a plain one"
        problem = f"not valid YAML; {mend}"  # the parser's own words may quote a secret
    except (AssertionError, ValueError, OverflowError):  # ruamel.yaml does not wrap these
        line, problem = 1, "not valid YAML; check any %YAML line and any \\U escape"
    else:
        if len(documents) < 2:
            return documents[0] if documents else None
        line, problem = _line(documents[1]), "a second YAML document; remove the --- above it"
    raise ConfigError([f"{file}:{line}: {problem}"])


def _line(source: nodes.Node) -> int:
    return int(source.start_mark.line) + 1


def _is_null(source: nodes.Node) -> bool:
    return isinstance(source, nodes.ScalarNode) and source.tag == "tag:yaml.org,2002:null"


@dataclass
class _Builder:
    environ: Mapping[str, str]
    values: int = 0
    characters: int = 0

    def fill(self, node: Node, source: nodes.Node, depth: int) -> Node:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            node.fault("too large or too deep once aliases are expanded; use fewer of them")
            raise OverflowError
        self.characters += len(node.key)
        if not _CORE_TAG.fullmatch(str(source.tag)) or (source.anchor and _is_null(source)):
            node.drop("put a value that begins with ! or & in quotes")
        elif isinstance(source, nodes.MappingNode):
            node.value = self.mapping(node, source, depth + 1)
        elif isinstance(source, nodes.SequenceNode):
            node.value = [
                self.fill(Node(f"{node.key}[{index}]", _line(item), node.faults), item, depth + 1)
                for index, item in enumerate(source.value)
            ]
        elif not _is_null(source):
            node.value = _VARIABLE.sub(lambda match: self.variable(node, match), source.value)
            self.characters += len(source.value) + len(node.value)
            if re.search("[\ud800-\udfff]", node.value):
                node.drop("not UTF-8 text")
        return node

    def mapping(self, node: Node, source: nodes.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            here = Node(node.key, _line(key), node.faults)
            if not isinstance(key, nodes.ScalarNode):
                here.fault("a key must be plain text; put a value that begins with { in quotes")
            elif key.tag == "tag:yaml.org,2002:merge":
                for base in value.value if isinstance(value, nodes.SequenceNode) else [value]:
                    if isinstance(entries := self.fill(here, base, depth).value, dict):
                        merged = entries | merged
                    else:
                        here.fault("<< takes a mapping or a list of them, such as `<<: *common`")
            elif not key.value.isprintable():
                node.child(key.value, here.line).fault("remove the invisible character in this key")
            elif key.value in own:
                first = own[key.value].line
                node.child(key.value, here.line).fault(f"also given on line {first}; keep one")
            else:
                own[key.value] = self.fill(node.child(key.value, here.line), value, depth)
        return merged | own

    def variable(self, node: Node, match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$$":
            return "$"
        if name is None:
            node.drop("write a variable as ${NAME} or ${NAME:-default}, and a literal $ as $$")
        elif default is not None:
            return self.environ.get(name) or default
        elif name in self.environ:
            return self.environ[name]
        else:
            node.drop(f"the variable {name} is not set; set it, or write ${{{name}:-default}}")
        return ""
