"""Choosing the region of a matmul: by the estimate, by how it lowers, and where in doubt by timing it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from ...compiler import CompileError
from . import ops, private, profit, timing, tokens
from .aten_matmuls import operands
from .dequantising import prologue_of, with_prologues
from .devices import why_no_estimates, why_no_kernels
from .graphs import Unsupported, listed, name_of, val
from .lowering import translated
from .profit import Estimate
from .regions import Reach, Region, Search, without
from .translate import Translation
from .trials import Trial, Untimed


@dataclass(frozen=True)
class Settings:
    """The backend's options."""

    fast_math: bool = False
    tune: bool = False
    interpreter: bool = False
    any_size: bool = False
    timing: bool = True

    @property
    def options(self) -> ops.Options:
        return ops.Options(self.fast_math, self.tune, {}, self.interpreter)


class Left(Exception):
    """Why a matmul stays with Inductor."""


@dataclass(frozen=True)
class Choice:
    region: Region
    translation: Translation
    reason: str


@dataclass(frozen=True)
class _Option:
    estimate: Estimate
    region: Region
    reach: Reach


def _work(region: Region) -> str:
    """Empty for a plain GEMM."""
    return " and ".join(
        filter(None, ["an operand's dequantising" * bool(region.prologue), listed(region.epilogue)])
    )


def _fusing(region: Region) -> str:
    return f"fusing {work}" if (work := _work(region)) else "fgc's plain GEMM"


def _why_no_timing(settings: Settings, gpu: str | None) -> str | None:
    if not settings.timing:
        return "the option timing is off"
    if torch.are_deterministic_algorithms_enabled() or private.is_inductor_deterministic():
        return "deterministic algorithms are on"
    return None if gpu else "there is no GPU to time it on"


class Chooser:
    """For one matmul. `is_provisional` says afterwards whether a timing was put off."""

    def __init__(self, matmul: Node, settings: Settings) -> None:
        self.matmul, self.settings, self.is_provisional = matmul, settings, False
        self.device = val(matmul).device
        self.spread: list[tokens.Values] = [{}]
        self.gpu = timing.gpu_name(self.device, settings.interpreter)
        self.why_no_estimates = None if settings.interpreter else why_no_estimates(self.device)
        self.why_no_timing = _why_no_timing(settings, self.gpu)

    def choose(self) -> Choice:
        """Raises Left."""
        matmul, any_size = self.matmul, self.settings.any_size
        if not self.settings.interpreter and (objection := why_no_kernels(self.device)):
            raise Left(objection)
        if self.why_no_estimates and self.why_no_timing and not any_size:
            raise Left(f"{self.why_no_estimates}, and {self.why_no_timing}")
        if any(private.example(size) is None for each in operands(matmul) for size in val(each).shape):
            raise Left("its sizes depend on data")
        if not any_size and (objection := profit.why_copied(matmul)):
            raise Left(objection)
        self.spread = tokens.spread(matmul)
        with private.assuming(self.spread[0]):
            is_dequantised = bool(prologue_of(matmul))
        note = ""
        if is_dequantised:
            try:
                return self._among_groups(prologues=True)
            except Left as left:
                note = f"; Inductor dequantises an operand, as {left}"
        try:
            choice = self._among_groups(prologues=False)
        except Left as left:
            raise Left(f"{left}{note}") from None
        return replace(choice, reason=choice.reason + note)

    def _among_groups(self, prologues: bool) -> Choice:
        """Raises Left."""
        with private.assuming(self.spread[0]):
            groups = list(self._groups())
            is_too_small = not self.settings.any_size and profit.is_too_small(self.matmul)
        notes = []
        for group in groups:
            try:
                return self._best(lambda search, group=group: group, prologues)
            except Left as left:
                notes.append(f"; as one of {len(group)} matmuls in a launch, {left}")
        if is_too_small:
            raise Left("it is too small to gain")
        try:
            return self._best(Search.partners, prologues)
        except Left as left:
            raise Left(f"{left}{''.join(notes[: not prologues])}") from None

    def _groups(self) -> Iterator[list[Node]]:
        """Matmuls that share a launch only if the passes sum them or join them, the most promising first."""
        search = Search(self.matmul, ())
        if len(addends := search.addends()) > 1:
            yield addends
        if len(addends) > 2:
            yield addends[:2]
        if len(search.partners()) == 1 and len(siblings := search.siblings()) > 1:
            yield siblings

    def _estimate(self, region: Region) -> Estimate:
        if self.settings.any_size:
            return profit.traffic_saved(region)
        return profit.estimate(region, self.spread)

    def _trimmed(self, search: Search, matmuls: list[Node], reach: Reach) -> _Option:
        """The longest chain, less each end whose removal gains more."""

        def valued(region: Region) -> _Option:
            return _Option(self._estimate(region), region, reach)

        best = valued(search.region(matmuls, search.chain(matmuls, reach)))
        for node in sorted(best.region.chain - set(matmuls), reverse=True):
            if node in best.region.chain and name_of(node) != "getitem":
                shorter = valued(search.region(matmuls, without(best.region.chain, node)))
                if shorter.region.epilogue and shorter.estimate.saving > best.estimate.saving:
                    best = shorter
        if (drawing := search.with_draws(best.region)) and self._may_time:
            return max(best, valued(drawing), key=lambda each: each.estimate.saving)
        return best

    @property
    def _may_time(self) -> bool:
        return not self.why_no_timing and not self.settings.any_size

    def _options(
        self, search: Search, matmuls: list[Node], reaches: list[Reach], prologues: bool
    ) -> list[_Option]:
        chains = {search.chain(matmuls, reach): reach for reach in reversed(reaches) if reach}
        options = [self._trimmed(search, matmuls, reach) for reach in sorted(chains.values())]
        options = [each for each in options if each.region.epilogue]
        if prologues or (not self.settings.any_size and (matmuls[1:] or profit.beats_cublas(self.matmul))):
            bare = search.region(matmuls, matmuls)
            options.append(_Option(self._estimate(bare), bare, Reach.NOTHING))
        if prologues:
            found = ((with_prologues(each.region), each.reach) for each in options)
            options = [_Option(self._estimate(region), region, reach) for region, reach in found if region]
        return [each for each in options if each.region.outputs]

    def _best(self, group: Callable[[Search], list[Node]], prologues: bool) -> Choice:
        """Raises Left."""
        banned: set[Node] = set()
        reaches, obstacle = list(Reach), None
        while reaches:
            with private.assuming(self.spread[0]):
                search = Search(self.matmul, banned)
                options = self._options(search, group(search), reaches, prologues)
                if not options:
                    raise Left(obstacle or search.why_nothing_follows())
                best = max(options, key=lambda each: each.estimate.saving)
                if objection := self._why_not_worth_trying(best):
                    limit = best.region.epilogue and search.why_it_ends(best.region)
                    raise Left(obstacle or objection + (f", as {limit}" if limit else ""))
            try:
                translation = translated(best.region, self.spread[0], self.settings.any_size)
                return Choice(best.region, translation, self._confirmed(best, translation))
            except Unsupported as fault:
                blamed = fault.node
                if blamed and name_of(blamed) == "getitem":
                    blamed = blamed.all_input_nodes[0]
                if best.region.epilogue or not obstacle:
                    at = f"at {listed([blamed])}, " if blamed and blamed is not self.matmul else ""
                    obstacle = f"{at}{fault}"
                if blamed is self.matmul or blamed in best.region.prologue:
                    break
                if blamed is None or blamed in banned:
                    reaches = [each for each in reaches if each < best.reach]
                else:
                    banned.add(blamed)
        raise Left(obstacle)

    def _why_not_worth_trying(self, option: _Option) -> str | None:
        estimate, fusing = option.estimate, _fusing(option.region)
        if estimate.is_copied:
            return "a result or an input is not laid out for TMA, and would be copied"
        if estimate.saving > (estimate.least if self._may_time else estimate.doubt):
            return None
        if estimate.saving > estimate.least:
            return f"{fusing} may save {estimate}, which only a timing could show, and {self.why_no_timing}"
        if estimate.saving < 0:
            return f"{fusing} would lose {Estimate(-estimate.saving)}"
        return f"{fusing} would gain too little, {estimate}"

    def _confirmed(self, option: _Option, translation: Translation) -> str:
        """The reason to fuse. Raises Unsupported."""
        estimate, work = option.estimate, _work(option.region) or "no epilogue"
        expected = f"{work}; it should save {estimate}"
        if not (self.gpu and self._may_time) or (estimate.is_sure and not self.why_no_estimates):
            return expected
        encoded = ops.encode(translation, replace(self.settings.options, tune=False))
        blamed = next(iter(option.region.draws), None)  # the rest may gain with Inductor's mask
        try:
            verdict = Trial(option.region, translation, encoded, self.spread).verdict(self.gpu)
        except CompileError as fault:
            raise Unsupported(fault.message, blamed) from None
        except Untimed as fault:
            self.is_provisional |= fault.passes
            if self.why_no_estimates or estimate.saving <= estimate.doubt or blamed:
                raise Unsupported(f"{_fusing(option.region)} has to be timed, but {fault}", blamed) from None
            return f"{expected}, and was not timed, as {fault}"
        if not verdict.gains:
            raise Unsupported(f"{_fusing(option.region)} {verdict}", blamed)
        return f"{work}; it {verdict}"
