"""What the backend keeps beside a graph in Inductor's cache.

When AOTAutograd's cache has a graph, the backend's pass does not run. These notes then fill the report, and
say which kernels to load.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch

from ...compiler.driver.cache import Entry
from . import ops
from .choosing import Settings
from .reporting import Decision, record


@dataclass(frozen=True)
class Notes:
    """Those of one graph. `is_provisional` says that a timing was put off, so they must not be kept."""

    decisions: list[Decision]
    wanted: list[ops.Wanted]
    is_provisional: bool = False

    def text(self) -> str:
        wanted = [(encoded, sizes, str(device)) for encoded, sizes, device in self.wanted]
        fields = {"decisions": list(map(asdict, self.decisions)), "wanted": wanted}
        return json.dumps(fields, default=lambda sizes: [sizes.start, sizes.stop])

    @staticmethod
    def parsed(text: bytes) -> "Notes":
        fields = json.loads(text)
        decisions = [Decision(**each | {"shape": tuple(each["shape"])}) for each in fields["decisions"]]
        wanted: list[ops.Wanted] = [
            (
                encoded,
                {n: range(*s) if isinstance(s, list) else s for n, s in sizes.items()},
                torch.device(on),
            )
            for encoded, sizes, on in fields["wanted"]
        ]
        return Notes(decisions, wanted)


class WarmStart:
    """The `private.Keeper` of a backend with these settings. A graph's key in Inductor's cache has `key`."""

    def __init__(self, settings: Settings) -> None:
        self.key = f"{ops.fingerprint()} {settings}"

    def keep(self, graph_key: str, notes: Notes) -> None:
        if not notes.is_provisional:
            Entry("decisions", graph_key).write(notes.text().encode())

    def restore(self, graph_keys: Iterable[str]) -> bool:
        """False, with nothing done, if some graph has no notes."""
        texts = [Entry("decisions", each).read() for each in graph_keys]
        if not all(texts):
            return False
        notes = [Notes.parsed(each) for each in texts if each]
        for decision in (decision for each in notes for decision in each.decisions):
            record(decision)
        ops.build_all(wanted for each in notes for wanted in each.wanted)
        return True
