"""The two processes, control and the worker: wiring only."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector. Imports make almost no garbage, but collecting takes a quarter
    of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
