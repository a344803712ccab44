"""``search``, and the same for a cell."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from numbers import Real
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from shardbook.api import session
from shardbook.api.picture import Picture
from shardbook.api.report import Report
from shardbook.engine import pipeline
from shardbook.engine.ops import ragged
from shardbook.engine.search import code, searching
from shardbook.engine.search.cells import SearchedCell
from shardbook.engine.search.functions import SearchedFunction
from shardbook.engine.search.laid_out import LaidOut
from shardbook.engine.trials.cells import Replanner
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.model.hardware import Target
from shardbook.model.search import Outcome, Planned
from shardbook.views.pages.search import search_document
from shardbook.views.widgets import output

SECONDS = 60
Tell = Callable[[str], None]


class Candidate:
    """One layout of a searched function. It was compiled, and ``report`` has its figures."""

    def __init__(self, searched: SearchedFunction, planned: Planned) -> None:
        self._layout, self._words = LaidOut(searched, planned.proposal), planned.proposal.words
        self.report = Report(planned.record)

    @property
    def mesh(self) -> Mesh:
        """On accelerators if there are enough, else on simulated CPUs."""
        return self._layout.mesh

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """A pytree for each argument, with those given by keyword last. None for a static one."""
        return self._layout.in_shardings

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The function, jitted with this layout's shardings and constraints."""
        return self._layout.function()

    @cached_property
    def code(self) -> str:
        """The mesh, the specs and the constraints, in plain JAX."""
        return code.plain_jax(self._layout)

    def __repr__(self) -> str:
        return f"<Candidate: {self._words}>"


def _picture(outcome: Outcome, code_of: Callable[[int], str], cell: str = "") -> tuple[Any, Any]:
    document = search_document(outcome, cell)

    def live() -> Any:
        from shardbook.views.widgets.search import search_widget

        return search_widget(outcome, document, code_of)

    return document, live if outcome.candidates else None


class Search(Picture):
    """The layouts that ``search`` compiled. ``candidates`` has them, the best first."""

    def __init__(self, searched: SearchedFunction, outcome: Outcome) -> None:
        self.candidates = found = [Candidate(searched, x) for x in outcome.candidates]
        super().__init__(*_picture(outcome, lambda number: found[number].code))

    @property
    def best(self) -> Candidate | None:
        """None only if the search was interrupted before it had compiled any."""
        return next(iter(self.candidates), None)


def _check(fn: object, kwargs: object, mesh: object, seconds: object) -> None:
    if not callable(fn):
        raise ShardbookError(
            f"search needs a function first, not a {type(fn).__name__}.\n"
            "Write search(fn, *args, target='v5e:4x4')."
        )
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise ShardbookError(
            f"kwargs is a {type(kwargs).__name__}, but must map names to values.\n"
            "Write kwargs={'name': value}."
        )
    if not isinstance(mesh, Mesh | AbstractMesh | None):
        raise ShardbookError(
            f"mesh is a {type(mesh).__name__}, not a Mesh.\n"
            "Write mesh=shardbook.mesh(data=4, model=2), or leave it to the search."
        )
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise ShardbookError(
            f"seconds must be a positive number, not {seconds!r}.\nWrite seconds=60."
        )


def search(
    fn: Callable[..., Any],
    *args: Any,
    target: str,
    kwargs: Mapping[str, Any] | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    keep: str | Iterable[str] = (),
    seconds: float = SECONDS,
) -> Search:
    """Find the fastest layout of a function that fits a target.

    >>> found = shardbook.search(step, params, opt_state, tokens, target="v5e:8x8")
    >>> found.best.function(params, opt_state, tokens)

    It chooses the mesh, the specs of the arguments and results, and constraints inside. It only
    compiles, and needs neither the hardware nor its compiler. An interrupt returns what it has.

    Args:
        fn: The function. What its own ``jit`` donates is donated, and its constraints stay.
        *args: Its arguments, as arrays or ``ShapeDtypeStruct``s. Only their shapes count.
        target: The hardware, such as ``"v5e:8x8"``.
        kwargs: Its keyword arguments.
        mesh: The mesh, if that is not to be chosen.
        keep: The names of arguments whose specs stay as they are, which fixes the mesh to theirs.
        seconds: How long it may take. It always compiles one layout.

    Returns:
        A ``Search``, with ``candidates`` and ``best``.
    """
    kwargs, chosen = {} if kwargs is None else kwargs, parse_target(target)
    _check(fn, kwargs, mesh, seconds)
    if mesh is not None:
        chosen.for_devices(mesh.size)
    names = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    if not all(isinstance(name, str) for name in names):
        raise ShardbookError("keep takes the names of arguments.\nWrite keep=['params'].")
    with output.progress("Tracing") as tell:
        make = partial(SearchedFunction, fn, args, kwargs, mesh, names, session.current_mesh)
        return search_function(make, chosen, tell, seconds)


def search_function(
    make: Callable[[], SearchedFunction], target: Target, tell: Tell, seconds: float = SECONDS
) -> Search:
    deadline = time.monotonic() + seconds
    with pipeline.engaged():
        ragged.install()
        searched = make()
        return Search(searched, searching.search(searched, target, deadline, tell))


def search_cell(
    replanner: Replanner,
    target: Target,
    options: Mapping[str, str],
    tell: Tell,
    *,
    keeps_mesh: bool,
) -> tuple[Picture, Outcome]:
    deadline = time.monotonic() + SECONDS
    with pipeline.engaged():
        searched = SearchedCell(replanner, options, keeps_mesh=keeps_mesh)
        outcome = searching.search(searched, target, deadline, tell)
    cells = [searched.code(planned.proposal) for planned in outcome.candidates]
    return Picture(*_picture(outcome, cells.__getitem__, "".join(cells[:1]))), outcome
