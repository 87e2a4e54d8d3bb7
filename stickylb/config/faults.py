"""How a bad file is reported."""


class ConfigError(Exception):
    """All that is wrong with a file. Each fault is one line: `FILE:LINE: KEY: what to mend`."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(self.faults)
