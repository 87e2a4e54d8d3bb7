"""What the demo prints: with colour and bars on a terminal, and plain text in a pipe."""

from rich.console import Console
from rich.text import Text

_BAR = 30


class Report:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._steps = 0
        self.broken = 0  # claims that did not hold

    def _print(self, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(*parts))

    def heading(self, text: str) -> None:
        self._print("\n", (text, "bold"))

    def step(self, text: str) -> None:
        self._steps += 1
        self.heading(f"{self._steps}. {text}")

    def note(self, text: str) -> None:
        self._print("   ", text)

    def command(self, text: str, purpose: str) -> None:
        self._print("   ", (f"# {purpose}", "dim"), "\n   ", (text, "cyan"))

    def share(self, label: str, part: int, whole: int, colour: str = "cyan") -> None:
        bar = ""
        if self._console.is_terminal and not self._console.options.ascii_only:
            bar = "  " + "■" * round(_BAR * part / whole)
        self._print(f"     {label:<16}{part / whole:>6.1%}  {part:>3} of {whole}", (bar, colour))

    def claim(self, holds: bool, text: str) -> None:
        self.broken += not holds
        self._print("   ", ("ok", "green") if holds else ("FAILED", "bold red"), "  ", text)
