"""What the commands' flags share. Of a repeated flag, argparse itself would keep only the last."""

import argparse
from typing import Any

SEPARATOR = "// -----"
"""What --split-input-file splits at."""
GPU_SECONDS = 20
"""The --timeout of `fgc selftest`, unless it is given."""


class Once(argparse.Action):
    """A flag with one value, whose default is None."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest)) not in (None, values):
            raise argparse.ArgumentError(self, f"needs one value, got {earlier} and {values}")
        setattr(namespace, self.dest, values)


class Merged(argparse.Action):
    """A flag whose values are dictionaries, which add up."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        for name in values:
            if earlier.get(name, values[name]) != values[name]:
                raise argparse.ArgumentError(
                    self, f"needs one {name}, got {earlier[name]} and {values[name]}"
                )
        setattr(namespace, self.dest, earlier | values)
