"""The user's expression that JAX refused, to be traced again with a change."""

from __future__ import annotations

import ast
import contextlib
import copy
import io
import linecache
import math
import textwrap
import traceback
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from shardbook.analysis.findings.draft import with_code
from shardbook.engine.diagnosis import tracers
from shardbook.engine.interop import internals, layouts, unfinished, versions
from shardbook.engine.interop.aliases import Array, Aval, Jaxpr, PyTree
from shardbook.engine.reflect import code_files, syntax
from shardbook.engine.reflect.contents import closure_of
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.body_so_far import BodySoFar
from shardbook.model.changes import Change
from shardbook.model.source import Expression, Source

_HARMLESS = ("len", "abs", "int", "float", "slice")
_THE_CALL = "<the call>"
Evaluate = Callable[..., list[Array]]


class Traced(NamedTuple):
    closed: Jaxpr
    types: PyTree
    arguments: Sequence[Array]
    """The tracers that its inputs stand for."""


class Fix(NamedTuple):
    sentence: str
    edits: Sequence[Edit]
    function: ast.FunctionDef | None = None
    """One that the expression calls, if that is what the edits change."""
    change: Change | None = None
    """The same, if a trial can make it."""
    is_for_some_calls: bool = False
    """It leaves the line as it is when other layers run it."""
    drawback: str = ""
    """What it costs, if a change further out might not."""


class Side(NamedTuple):
    """One of the dimensions that meet. Without an array, it is one that a spec asks for."""

    axes: tuple[str, ...]
    array: Array | None = None
    dim: int = -1
    """From the end, since a ``vmap`` or a ``scan`` hides the first."""
    name: str = ""


Meeting = Sequence[Side]


class Answer(str):
    """To an error."""

    change: Change | None = None
    """A trial that raised it can go on with this."""
    meetings: Sequence[Meeting] = ()
    """With these, the spec to change may be found on an earlier line."""
    cause = remedy = ""
    """The parts of its text that go before and after such a change."""
    place: Expression | None = None
    frame: FrameType | None = None


def _within_mesh_of(types: Sequence[Aval], function: Callable[[], None]) -> None:
    """The trace that failed has ended, and its mesh and manual axes with it."""
    now = jax.sharding.get_abstract_mesh()
    meshes = [now, *(x.sharding.mesh for x in types if hasattr(x, "sharding"))]
    mesh = max(meshes, key=lambda mesh: (len(mesh.manual_axes), not mesh.empty))
    if manual := set(mesh.manual_axes) - set(now.manual_axes):
        outer = mesh.update_axis_types(dict.fromkeys(manual, AxisType.Auto)) if now.empty else now
        is_checked = any(map(versions.typed_varying, types))
        options: dict[str, Any] = {"mesh": outer, "axis_names": manual, "check_vma": is_checked}
        jax.make_jaxpr(jax.shard_map(function, in_specs=(), out_specs=None, **options))()
    else:
        with jax.sharding.use_abstract_mesh(mesh):
            function()


def _there_and_back(function: Evaluate, avals: Sequence[Aval]) -> None:
    def inexact(*given: Array) -> list[Array]:
        return [x for x in function(*given) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]

    def both(*arguments: Array) -> None:
        results, backward = jax.vjp(inexact, *arguments)
        backward(results)

    jax.make_jaxpr(both)(*avals)


def _on_split_rows(
    axes: Sequence[str], function: Evaluate, avals: Sequence[Aval], whole: Container[int] = ()
) -> None:
    """Those at the places in ``whole`` are closed over, and not mapped."""
    mesh = jax.sharding.get_abstract_mesh()
    rows = math.prod(mesh.shape[axis] for axis in axes)

    def stacked(x: Aval) -> Aval:
        spec = layouts.partition_spec((tuple(axes), *layouts.plain_spec(x.sharding.spec)))
        return x.update(shape=(rows, *x.shape), sharding=jax.NamedSharding(mesh, spec))

    def mapped(*given: Array) -> None:
        own = {n: x for n, x in enumerate(given) if n not in whole}
        jax.vmap(lambda row: function(*(row.get(n, x) for n, x in enumerate(given))))(own)

    jax.make_jaxpr(mapped)(*(x if n in whole else stacked(x) for n, x in enumerate(avals)))


def _shown(source: Source, is_in_the_cell: bool) -> Source:
    return Source(source.line, source.text) if is_in_the_cell else source


class Scene:
    """One of the user's frames, as it was when the error passed through it."""

    def __init__(
        self,
        at: Expression,
        variables: ChainMap[str, Any],
        cell_file: str | None = None,
        caller: Scene | None = None,
        frame: FrameType | None = None,
    ) -> None:
        self.at, self.variables, self.caller = at, variables, caller
        self.frame, self._cell_file = frame, cell_file
        self.source = _shown(at.source, at.filename == cell_file)
        node = syntax.node_of(at)
        self.node = node if isinstance(node, ast.expr) else None
        self.statement = node if isinstance(node, ast.AugAssign) else None
        self._transformed: Callable[[Evaluate, Sequence[Aval]], object] | None = None
        """Traces it as JAX was transforming it, where that is what failed."""

    @property
    def is_installed(self) -> bool:
        return code_files.is_installed(self.at.filename)

    def code(self, node: ast.expr | ast.stmt, edits: Sequence[Edit] = ()) -> str:
        return syntax.code_of(self.at.filename, node, edits)

    def as_operand(self, node: ast.expr) -> str:
        return syntax.as_operand(node, self.code(node))

    def name_of(self, function: ast.AST | None) -> str:
        """Without its module. One of JAX's has its own name, whatever it was imported as."""
        spelled = getattr(function, "id", "")
        value = self.variables.get(spelled)
        if isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] == "jax":
            return value.__name__
        return spelled or getattr(function, "attr", "")

    @property
    def called(self) -> str:
        return self.name_of(getattr(self.node, "func", None))

    def under_grad(self) -> Scene:
        """To be traced with its gradient, if it was and is refused only then."""
        if not (any(map(internals.has_a_tangent, self.leaves_read())) and self.after(Fix("", ()))):
            return self
        scene = copy.copy(self)
        scene._transformed = _there_and_back
        return scene

    def under_vmap(self, axes: tuple[str, ...]) -> Scene:
        """To be traced on rows that these Explicit axes split."""
        scene = copy.copy(self)
        scene._transformed = partial(_on_split_rows, axes)
        return scene

    def formula(self) -> Scene | None:
        """The larger one that its expression is a part of, if evaluating that calls only JAX."""
        whole = copy.copy(self)
        whole.at = syntax.formula_of(self.at)
        node = syntax.node_of(whole.at)
        if not (self.node and isinstance(node, ast.expr)) or node is self.node:
            return None
        whole.node, calls = node, (x for x in ast.walk(node) if isinstance(x, ast.Call))
        others = (x.func for x in calls if not syntax.is_call_of_jax(x))
        names = (getattr(x, "attr", "") or ast.unparse(x) for x in others)
        return whole if all(x in _HARMLESS or hasattr(jax.Array, x) for x in names) else None

    def names_in(self, tree: ast.AST, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        found, variables = {}, ChainMap(dict(more or {}), self.variables)
        for name in syntax.names_in(tree):
            with contextlib.suppress(KeyError):
                found[name] = variables[name]
        return found

    def stored(self, node: ast.AST | None) -> Any:
        """Of a literal, a variable, or an attribute or an item of one. None for any other code."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
            case ast.Name(name):
                return self.variables.get(name)
            case ast.Attribute(holder, name):
                owner = self.stored(holder)
                if isinstance(owner, tuple):
                    return getattr(owner, name, None)
                return getattr(owner, "__dict__", {}).get(name)
            case ast.Subscript(holder, index):
                owner, key = self.stored(holder), self.stored(index)
                if isinstance(owner, Mapping | list | tuple) and isinstance(key, int | str):
                    with contextlib.suppress(LookupError, TypeError):
                        return owner[key]  # type: ignore[index]
        return None

    def parts_stored(self) -> list[tuple[ast.expr, Any]]:
        parts = (x for x in ast.walk(self.node) if isinstance(x, ast.expr)) if self.node else ()
        return [(part, value) for part in parts if (value := self.stored(part)) is not None]

    def leaves_read(self) -> list[Any]:
        return jax.tree.leaves([value for _, value in self.parts_stored()])

    def traced(
        self, code: str | ast.expr, prelude: str = "", more: Mapping[str, Any] | None = None
    ) -> Traced | None:
        """On stand-ins for its arrays. None if JAX refuses that too, in whatever way.

        Given one of its own nodes, the steps keep their place in the user's file.
        """
        found: list[Traced] = []

        def evaluate(*stand_ins: Array) -> list[Array]:
            known = dict(zip(map(id, read), stand_ins))
            scope = tracers.replaced(lambda x: known[id(x)], names, attributes)
            exec(compile(tree, filename, "exec"), scope := {**scope, "jax": jax})
            types.append(jax.tree.map(jax.typeof, scope["shardbook_value"]))
            return jax.tree.leaves(scope["shardbook_value"])

        def trace() -> None:
            if self._transformed:
                self._transformed(evaluate, avals)
            if self.mapped_axes and any(map(unfinished.is_mapped, read)):
                whole = [n for n, x in enumerate(read) if not unfinished.is_mapped(x)]
                _on_split_rows(self.mapped_axes, evaluate, avals, whole)
            found.append(Traced(jax.make_jaxpr(evaluate)(*avals), types[-1], read))

        types: list[PyTree] = []
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            value = code if isinstance(code, str) else "..."
            tree, filename = ast.parse(f"{prelude}\nshardbook_value = ({value})"), "<string>"
            if isinstance(code, ast.expr) and isinstance(last := tree.body[-1], ast.Assign):
                last.value, filename = code, self.at.filename
            names = self.names_in(tree, more)
            attributes = {x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
            read = tracers.found_in(list(names.values()), attributes)
            avals = list(map(jax.typeof, read))
            _within_mesh_of([*avals, *self._blocks_nearby], trace)
        return found[0] if found else None

    @cached_property
    def mapped_axes(self) -> list[str]:
        """Its types do not show them, but no result of a mapped array can have them again."""
        return unfinished.mapped_axes(self.frame)

    @cached_property
    def _blocks_nearby(self) -> list[Aval]:
        """An expression may name a manual axis, and yet read no array that has its mesh."""
        values = list(self.variables.maps[0].values())
        with contextlib.suppress(ValueError, TypeError):  # Not every dict can be flattened.
            values += self.leaves_read()
        own = (jax.typeof(x) for x in values if isinstance(x, jax.core.Tracer))
        blocks = list(filter(layouts.manual_axes, own))
        return blocks + (self.caller._blocks_nearby if self.caller else [])

    @property
    def manual_axes(self) -> set[str]:
        return {axis for x in self._blocks_nearby for axis in layouts.manual_axes(x)}

    @property
    def manual_sizes(self) -> dict[str, int]:
        meshes = ((x.sharding.mesh, layouts.manual_axes(x)) for x in self._blocks_nearby)
        return {axis: mesh.shape[axis] for mesh, axes in meshes for axis in sorted(axes)}

    @property
    def mesh_axes(self) -> Sequence[str]:
        """Inside a ``shard_map``."""
        return next((x.sharding.mesh.axis_names for x in self._blocks_nearby), ())

    def body_so_far(self) -> BodySoFar:
        """Of the ``shard_map`` that it is in."""
        return BodySoFar(unfinished.body_around(self.frame), self._cell_file)

    def type_of(self, node: ast.expr) -> Aval | None:
        """None unless it is one array."""
        traced = self.traced(self.code(node))
        return traced.types if traced and hasattr(traced.types, "sharding") else None

    def after(self, fix: Fix) -> Traced | None:
        if self.statement:
            return self.traced("()", self.code(self.statement, fix.edits))
        assert self.node
        if not fix.function:
            # In its own place, it gets the new spec that a trial gives a reshard in it.
            return self.traced(self.code(self.node, fix.edits) if fix.edits else self.node)
        first, _, last, _ = syntax.span_of(fix.function)
        prelude = textwrap.dedent(syntax.edited(self.at.filename, fix.edits, first, last))
        more = closure_of(self.variables[fix.function.name])
        return self.traced(self.code(self.node, fix.edits), prelude, more)

    def in_words(self, fix: Fix) -> str:
        statements = dict.fromkeys(
            syntax.lines_around(Expression(self.at.filename, edit.span)) for edit in fix.edits
        )
        code = (syntax.edited(self.at.filename, fix.edits, *lines) for lines in statements)
        where = Source(min(statements)[0], file=self.source.file).where
        where = "the call" if self.at.filename == _THE_CALL else where
        where += code_files.in_its_package(self.at.filename)
        sentence = f"{fix.sentence} With {where} written so, JAX traces it:"
        return with_code(sentence, *map(textwrap.dedent, code))


def scene_at(
    step: TracebackType, cell_file: str | None = None, caller: Scene | None = None
) -> Scene:
    frame = step.tb_frame
    at = syntax.expression_at(frame.f_code, step.tb_lasti)
    return Scene(at, ChainMap(frame.f_locals, frame.f_globals), cell_file, caller, frame)


def scenes_of(error: Exception, cell_file: str | None) -> list[Scene]:
    """Innermost first."""
    step, found = error.__traceback__, list[Scene]()
    while step:
        if not code_files.is_framework(step.tb_frame.f_code.co_filename):
            scene = scene_at(step, cell_file, found[-1] if found else None)
            # A package that raises an error, or passes one on, does not end the search for a fix.
            if scene.node or scene.statement or not scene.is_installed:
                found.append(scene)
        step = step.tb_next
    return found[::-1]


def scene_of_call(code: str, variables: Mapping[str, Any]) -> Scene:
    """For ``explain``'s own call of a function, which no frame of the user's makes."""
    linecache.cache[_THE_CALL] = len(code), None, [code + "\n"], _THE_CALL
    return Scene(Expression(_THE_CALL, (1, 0, 1, len(code.encode()))), ChainMap(dict(variables)))


def traced_source(error: Exception, cell_file: str | None) -> Source | None:
    """The user's line, for an error that came after it was traced, as in its backward pass."""
    cause = error.__cause__
    if not (cause and internals.is_an_earlier_trace(cause)):
        return None
    frames = traceback.walk_tb(cause.__traceback__)
    own = [(x.f_code, line) for x, line in frames if code_files.is_users(x.f_code.co_filename)]
    return (
        _shown(code_files.source_at(*own[-1]), own[-1][0].co_filename == cell_file) if own else None
    )


class Solved(NamedTuple):
    scene: Scene
    fix: Fix
    text: str
    traced: Traced


def solve(scenes: Iterable[Scene], fixes: Callable[[Scene], Iterator[Fix]]) -> Solved | None:
    """The first fix that traces, in the innermost frame where the error can be had again.

    An installed package is the last place to change.
    """
    for scene in sorted(scenes, key=lambda scene: scene.is_installed):
        if not (scene.node or scene.statement) or scene.after(Fix("", ())):
            continue
        for fix in fixes(scene):
            if fix.edits and (traced := scene.after(fix)):
                return Solved(scene, fix, scene.in_words(fix), traced)
    return None
