"""The search itself: what to compile, in what order, and when to stop."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from jax.sharding import Mesh

from shardbook.analysis.choices import factorisations
from shardbook.analysis.layouts.naming import Naming
from shardbook.analysis.layouts.pricing import Items, Pricing
from shardbook.analysis.layouts.ranking import Ranking
from shardbook.analysis.layouts.splitting import Choice
from shardbook.engine import pipeline
from shardbook.engine.execute.options import Options
from shardbook.engine.interop import devices, layouts
from shardbook.engine.interop.accelerators import torus
from shardbook.engine.interop.aliases import Var
from shardbook.engine.search.constraints import Constraints
from shardbook.engine.search.outlining import Outlining
from shardbook.engine.trace.program import Program
from shardbook.model.changes import Change, PassIn, Respec
from shardbook.model.errors import ShardbookError
from shardbook.model.hardware import Target
from shardbook.model.layout import Spec, axes_in
from shardbook.model.mesh import MeshInfo
from shardbook.model.omissions import problem_of
from shardbook.model.record import Record
from shardbook.model.search import Outcome, Planned, Proposal, rank, seconds_of
from shardbook.model.units import format_seconds, plural, some_of

_MOST_AXES = 3
_ORDER = "PPFMVPMFVM"
"""What to compile: the best of a new Family, or of a Plain one; or the best so far on another Mesh,
or in another Variety."""
_FEW_EQUATIONS = 100
"""A program of no more compiles so quickly that it goes through the order three times."""
_LEAST_COMPILED, _MOST_SHOWN = 4, 10
_SLOWER_AT_WORST = 1.3
"""The next compilation ÷ the longest so far."""
_MOST_FAILURES, _MOST_IN_A_FAMILY = 24, 4
_SHARE_FOR_RANKING = 0.3
_AS_GOOD = 1.001
_WORTH_PINS = _LESS_MEMORY = 0.99
# No figure depends on the machine code, which takes a third of the time to optimize.
_NO_MACHINE_CODE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Searched(ABC):
    """A function or a cell."""

    program: Program
    fixed: dict[Var, Spec]
    """The arguments and constants whose specs are not to be chosen."""
    mesh: Mesh | None = None
    """If it is not to be chosen."""
    can_constrain = can_pin = True
    remarks: tuple[str, ...] = ()

    @abstractmethod
    def laid_out(self, proposal: Proposal) -> Program: ...

    @abstractmethod
    def yours(self, target: Target) -> Record | None:
        """The user's own layout, if there is one for so many devices."""

    def allows(self, change: Change) -> bool:
        return True

    def mesh_for(self, proposal: Proposal) -> Mesh:
        sizes = dict(proposal.mesh)
        return self.mesh or devices.make_mesh(sizes, explicit=False, platform=None, for_a_plan=True)


def is_for(program: Program, target: Target) -> bool:
    return bool(program.mesh and program.mesh.size in (target.chips, target.chips * target.cores))


def priced(program: Program, target: Target) -> Record:
    """By this machine's compiler: a target's own can take minutes for each layout."""
    is_cpu = not program.mesh or program.mesh.devices.flat[0].platform == "cpu"
    options = (_NO_MACHINE_CODE if is_cpu else {}) | program.compiler_options
    program = replace(program, compiler_options=options, is_passing=True)
    record = pipeline.run(program, Options(plan=True, previews=False)).record
    if not record.compiled:
        raise ShardbookError(next((x.message for x in record.findings), "The compiler refused it."))
    record = pipeline.on_other_hardware(record, target)
    return replace(record, findings=tuple(replace(x, remedies=()) for x in record.findings))


def _meshes(target: Target, fixed: Mesh | None) -> Iterator[MeshInfo]:
    if fixed:
        yield layouts.mesh_info(fixed)
        return
    count = target.chips * target.cores
    for axes in range(1, _MOST_AXES + 1):
        for sizes in factorisations(count, axes):
            if (axes == 1 or 1 not in sizes) and torus.can_lay(sizes, target):
                yield MeshInfo(tuple(map(str, range(axes))), sizes, tuple(range(count)))


class _OutOfTime(Exception):
    pass


class _Search:
    def __init__(
        self, searched: Searched, target: Target, deadline: float, tell: Callable[[str], None]
    ) -> None:
        self._searched, self._target, self._deadline, self._tell = searched, target, deadline, tell
        self._found: dict[Choice | None, Planned] = {}
        self._tried: list[Choice] = []
        self._failures: list[Exception] = []
        self._refused: list[Choice] = []
        self._yours: Record | None = None
        self._longest, self._remarks = 0.0, list(searched.remarks)
        self._ranking: Ranking | None = None

    def _prepare(self) -> None:
        searched, program = self._searched, self._searched.program
        self._outlining = Outlining(program, searched.fixed)
        self._constraints, self._items = (
            Constraints(self._outlining),
            Items(self._outlining.outline),
        )
        self._ranking = Ranking(self._items, self._target.capacity)
        given = dict(zip(program.input_variables, (item.name for item in program.inputs)))
        self._names = [given.get(v) or program.constant_names[v] for v in program.jaxpr.invars]
        state = {item.state_of for item in program.outputs if item.state_of}
        self._naming = Naming(self._outlining.outline, self._ranking, self._names, state)
        count = self._target.chips * self._target.cores
        sizes = (
            size for form in (*self._ranking.work, *self._ranking.stored) for size in form.shape
        )
        if count > 1 and all(math.gcd(size, count) == 1 for size in sizes):
            self._remarks.append(
                f"Nothing can be split, as no size shares a factor with {count} devices. Pad one."
            )
        if unfollowed := self._outlining.steps.unfollowed:
            named = some_of(unfollowed, 5)
            self._remarks.append(f"Left to the compiler, as its dimensions are not known: {named}.")

    def _rank(self, ranking: Ranking, pricings: Callable[[], list[Pricing]]) -> None:
        now = time.monotonic()
        deadline = now + (self._deadline - now) * _SHARE_FOR_RANKING
        for _ in itertools.chain(map(ranking.explore, pricings()), ranking.refinements()):
            if time.monotonic() > deadline:
                self._remarks.append(
                    "The ranking was cut short. More seconds may find a better one."
                )
                return

    def _proposal(self, choice: Choice, constraints: str = "needed") -> Proposal:
        """``constraints`` are those ``needed``, ``none``, or ``all``: one for every operation."""
        searched, outline = self._searched, self._outlining.outline
        program, mesh = searched.program, searched.mesh
        axes = tuple(map(str, mesh.axis_names)) if mesh else self._naming.axes(choice)
        spec_of = cache(partial(self._items.splitting.spec, choice=choice, axes=axes))
        changes: list[Change] = [
            Respec("input", name, spec) if variable not in program.constants else PassIn(name, spec)
            for variable, name, spec in zip(
                program.jaxpr.invars, self._names, map(spec_of, outline.inputs)
            )
            if variable not in program.constants or axes_in(spec)
        ]
        outputs = zip(program.outputs, outline.outputs)
        changes += (Respec("output", item.name, spec_of(form)) for item, form in outputs)
        if constraints != "none" and searched.can_constrain and math.prod(choice.sizes) > 1:
            written, held = self._constraints.written(spec_of)
            changes += filter(searched.allows, written)
            if searched.can_pin:
                changes += self._constraints.pinned(
                    spec_of, held if constraints == "needed" else set()
                )
        return Proposal(tuple(zip(axes, choice.sizes)), tuple(changes), self._naming.words(choice))

    @property
    def _best(self) -> Choice | None:
        return min(self._found, key=lambda key: rank(self._found[key].record), default=None)

    @contextlib.contextmanager
    def _turn(self, what: str) -> Iterator[None]:
        """The first layout is compiled whatever the time, so that there is an answer."""
        start = time.monotonic()
        if self._longest and start + self._longest * _SLOWER_AT_WORST > self._deadline:
            raise _OutOfTime if self._found else self._failures[0]
        best = self._found.get(self._best)
        so_far = best and f"{format_seconds(seconds_of(best.record))} a step, {best.proposal.words}"
        self._tell(f"Compiling {what}" + (f". Best so far: {so_far}" if so_far else ""))
        yield
        self._longest = max(self._longest, time.monotonic() - start)

    def _compiled(self, proposal: Proposal) -> Planned | None:
        with self._turn(f"layout {len(self._found) + 1}"):
            try:
                return Planned(proposal, priced(self._searched.laid_out(proposal), self._target))
            except Exception as error:  # JAX or XLA may refuse a layout in any way.
                self._failures.append(error)
                return None

    def _has_a_chance(self, ranking: Ranking, choice: Choice, best: Record) -> bool:
        """The first few need none: they show what the best is better than."""
        if len(self._found) < _LEAST_COMPILED or not best.memory:
            return True
        if best.memory.fits:
            return ranking.may_beat(choice, seconds_of(best))
        enough = _LESS_MEMORY * best.memory.total if best.memory.fits is False else 0
        return ranking.priced[choice].held < max(enough, self._target.capacity)

    def _next(self, ranking: Ranking, kind: str) -> Choice | None:
        best, family = self._best, ranking.family
        suits: dict[str, Callable[[Choice], bool]] = {"P": ranking.is_plain}
        if best:
            suits["M"] = lambda x: sorted(x.rules) == sorted(best.rules)
            suits["V"] = lambda x: family(x) == family(best)
            ranking.move(best)

        def is_wanted(choice: Choice) -> bool:
            return (
                (kind not in suits or suits[kind](choice))
                and choice not in self._refused
                and (not best or self._has_a_chance(ranking, choice, self._found[best].record))
            )

        new = ranking.variety if kind == "V" else family
        return next(ranking.in_order(new, self._tried, is_wanted), None)

    def _try(self, ranking: Ranking, kind: str) -> bool:
        """Whether the rough memory has turned out so wrong that the ranking must be done again."""
        while len(self._failures) < _MOST_FAILURES and (choice := self._next(ranking, kind)):
            if planned := self._compiled(self._proposal(choice)):
                self._tried.append(choice)
                self._found[choice], memory, before = planned, planned.record.memory, ranking.scale
                temporaries = memory.temporaries if memory else 0
                ranking.learn(choice, seconds_of(planned.record), temporaries)
                return not 0.8 * before <= ranking.scale <= 1.25 * before
            # Explicit types may refuse one layout, and take another much like it.
            self._refused.append(choice)
            family = ranking.family(choice)
            if [*map(ranking.family, self._refused)].count(family) >= _MOST_IN_A_FAMILY:
                self._tried.append(choice)
        return False

    def _simplify(self, choice: Choice) -> None:
        """The winner without its constraints, if they do nothing; or with more, if those help."""
        for constraints, factor in (("none", _AS_GOOD), ("all", _WORTH_PINS)):
            old, proposal = self._found[choice], self._proposal(choice, constraints)
            if proposal != old.proposal and (new := self._compiled(proposal)):
                (its, cost, _), (ours, limit, _) = rank(new.record), rank(old.record)
                if (its, cost) <= (ours, limit * factor):
                    self._found[choice] = new

    def _like_yours(self, yours: Record) -> None:
        """With its state coming back as it went in, which the user's may not."""
        specs = {(v.role, v.name): v.layout.spec for v in yours.values if v.layout}
        program, mesh = self._searched.program, self._searched.mesh
        ends = [("input", item.name, specs.get(("input", item.name))) for item in program.inputs]
        ends += [
            (
                "output",
                x.name,
                specs.get(("input", x.state_of) if x.state_of else ("output", x.name)),
            )
            for x in program.outputs
        ]
        changes = tuple(Respec(role, name, spec) for role, name, spec in ends if spec is not None)
        proposal = Proposal(tuple(yours.mesh.shape.items()), changes, "your own specs")
        is_allowed = not mesh or tuple(mesh.shape.items()) == proposal.mesh
        if is_allowed and (planned := self._compiled(proposal)):
            self._found[None] = planned

    def _compile_yours(self) -> None:
        with self._turn("your own layout"):
            try:
                self._yours = self._searched.yours(self._target)
            except Exception as error:
                self._remarks.append(f"Your own layout could not be planned: {problem_of(error)}")

    def run(self) -> None:
        self._tell("Ranking layouts")
        self._prepare()
        ranking, target = self._ranking, self._target
        assert ranking

        @cache
        def pricings() -> list[Pricing]:
            meshes = _meshes(target, self._searched.mesh)
            return [Pricing(self._items, x, target, torus.placement(x, target)) for x in meshes]

        self._rank(ranking, pricings)
        is_small = len(self._searched.program.sites.all) <= _FEW_EQUATIONS
        for number, kind in enumerate(_ORDER * (3 if is_small else 1)):
            if self._try(ranking, kind):
                self._rank(ranking, pricings)
            if not self._found:
                raise self._failures[0]
            if not number:
                self._compile_yours()
        if best := self._best:
            self._simplify(best)
        if self._yours and rank(self._yours) < rank(self._found[self._best].record):
            self._like_yours(self._yours)

    def outcome(self, *remarks: str) -> Outcome:
        distinct: dict[str, Planned] = {}
        for planned in sorted(self._found.values(), key=lambda x: rank(x.record)):
            distinct.setdefault(planned.proposal.words, planned)
        candidates = tuple(distinct.values())[:_MOST_SHOWN]
        remarks = (*remarks, *self._remarks)
        if self._failures:
            count, first = plural(len(self._failures), "layout"), problem_of(self._failures[0])
            remarks += (f"{count} could not be compiled. The first: {first}",)
        ranked = len(self._ranking.priced) if self._ranking else 0
        return Outcome(self._target, candidates, self._yours, ranked, tuple(dict.fromkeys(remarks)))


def search(
    searched: Searched, target: Target, deadline: float, tell: Callable[[str], None]
) -> Outcome:
    """``deadline`` is on the clock of ``time.monotonic``. ``tell`` hears of each step."""
    target = target.for_devices(searched.mesh.size) if searched.mesh else target
    running = _Search(searched, target, deadline, tell)
    try:
        running.run()
    except _OutOfTime:
        return running.outcome("The time ran out. More seconds may find a better layout.")
    except KeyboardInterrupt:
        return running.outcome("The search was interrupted.")
    return running.outcome()
