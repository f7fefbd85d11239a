"""What the command and a case's process tell each other, through files."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from .cases import Case


@dataclass
class Outcome:
    """How far a case has come. It has passed once it has `seconds`."""

    stage: str = "the start"
    limit: int = 0  # the stage's, in seconds
    target: str = ""
    details: list[str] = field(default_factory=list)
    fault: str | None = None
    refusal: str | None = None  # why a backend that was asked for cannot lower the program
    seconds: float | None = None
    least_seconds: float = 0.0  # by the roofline


@dataclass
class Job:
    """`path` is where it is saved, in a folder that all the jobs of a run share."""

    path: Path
    case: Case
    arch: str | None
    backend: str | None
    gpu_limit: int  # in seconds
    outcome: Outcome = field(default_factory=Outcome)

    @staticmethod
    def load(path: Path) -> "Job":
        return pickle.loads(path.read_bytes())

    def save(self) -> None:
        """By a rename, because the process may be killed at any moment."""
        partial = self.path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(self))
        partial.replace(self.path)
