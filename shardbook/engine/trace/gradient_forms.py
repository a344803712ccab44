"""A user's gradient under ``shard_map``, written so that the devices' are combined as meant."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import starmap

from shardbook.engine.interop import versions
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace.blocks import Axes
from shardbook.engine.trace.dataflow import spec_axes
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.notation import axes_as_python
from shardbook.model.observations import Rewritten

_OF_JAX = ("grad", "value_and_grad", "jacrev", "hessian")
_OF_EQUINOX = ("filter_grad", "filter_value_and_grad")
_KEEPING_ARGUMENTS = ("jit", "vmap", "filter_jit", "filter_vmap")


class Gradient:
    """What a line shows of its ``grad(f)(…)``, also through variables and decorators."""

    def __init__(self, caller: Site, axes: Axes) -> None:
        self._caller, self._axes, self._call = caller, axes, caller.call
        self._kind = ""
        """The transformation's name, with its module."""
        self._function: ast.expr | ast.FunctionDef | None = None
        self._options: dict[str | None, ast.expr] = {}
        self._variables: dict[str, ast.expr | ast.FunctionDef] = {}
        """Those between the line and the transformation, with their values."""
        if self._call:
            self._follow(self._call.func)

    def _follow(self, node: ast.expr | ast.FunctionDef | None) -> None:
        match node:
            case ast.Name(name) if name not in self._variables:
                at = self._caller.calls[0]
                if value := syntax.value_of(name, at) or syntax.local_function(name, at):
                    self._variables[name] = value
                    self._follow(value)
            case ast.Call(args=[inner, *_]) if syntax.name_called(node) in _KEEPING_ARGUMENTS:
                self._follow(inner)
            case ast.Call(func, [function, *more], keywords):
                self._kind, self._function = ast.unparse(func), function
                self._options = {x.arg: x.value for x in keywords}
                self._options.update(zip(("argnums", "has_aux"), more))
            case ast.FunctionDef(decorator_list=[ast.Attribute() | ast.Name() as func]):
                self._kind, self._function = ast.unparse(func), node

    @property
    def is_known(self) -> bool:
        is_a_gradient = self._kind.rpartition(".")[2] in (*_OF_JAX, *_OF_EQUINOX)
        return is_a_gradient and None not in self._options

    def _is_only_for_this(self, name: str, value: ast.expr | ast.FunctionDef) -> bool:
        """Another caller may be outside the ``shard_map``, where ``pmean`` is an error."""
        return syntax.is_read_once(name, value, self._caller.calls[0].filename)

    def of_the_mean(self) -> Rewritten | None:
        function, flag = self._function, self._options.get("has_aux", ast.Constant(False))
        if not (self.is_known and self._call and function and isinstance(flag, ast.Constant)):
            return None
        if not all(starmap(self._is_only_for_this, self._variables.items())):
            return None
        mean, loss = f"jax.lax.pmean(…, {axes_as_python(self._axes)})", self._result(function)
        if flag.value:
            loss = loss.elts[0] if isinstance(loss, ast.Tuple) else None
        if loss and not isinstance(loss, ast.Starred):
            return self._caller.statement_with(syntax.around(loss, mean))
        if isinstance(function, ast.FunctionDef | ast.Lambda):
            return None
        args, options = (syntax.unlike(x, syntax.names_in(function)) for x in ("args", "options"))
        given = f"*{args}, **{options}" if self._call.keywords else f"*{args}"
        form = mean.replace("…", f"…({given})")
        if flag.value:
            form = f"(lambda loss, aux: ({mean.replace('…', 'loss')}, aux))(*…({given}))"
        return self._caller.statement_with(syntax.around(function, f"lambda {given}: {form}"))

    def combined(self, collective: str) -> list[Edit]:
        """A value is averaged too, as a mean of means is harmless. Any ``aux`` stays as it is."""
        assert self._call
        form = f"jax.lax.{collective}(…, {axes_as_python(self._axes)})"
        flag = self._options.get("has_aux", ast.Constant(False))
        has_value = "value_and" in self._kind
        if not isinstance(flag, ast.Constant):
            return []
        if flag.value or (has_value and collective == "psum"):
            pair = f"value, {form}" if has_value else f"{form}, aux"
            names = "value, grads" if has_value else "grads, aux"
            form = f"(lambda {names}: ({pair.replace('…', 'grads')}))(*…)"
        return syntax.around(self._call, form)

    def _result(self, function: ast.expr | ast.FunctionDef) -> ast.expr | None:
        """The expression that it returns, if that can be changed."""
        match function:
            case ast.Name(name):
                found = syntax.local_function(name, self._caller.calls[0])
                is_free = found and not found.decorator_list and self._is_only_for_this(name, found)
                return self._result(found) if found and is_free else None
            case ast.Lambda(body=value):
                return value
            case ast.FunctionDef(body=[*_, ast.Return(value)]):
                ends = sum(isinstance(x, ast.Return) for x in ast.walk(function))
                return value if ends == 1 else None
        return None

    def for_each_device(self, program: Program) -> Rewritten | None:
        """None for an NNX module, whose copy would lose the updates to its state."""
        numbers = self._options.get("argnums", ast.Constant(0))
        places = getattr(numbers, "elts", [numbers])
        is_plain = all(ast.unparse(x).isdigit() for x in places) and "nnx" not in self._kind
        if not (self.is_known and self._call and is_plain):
            return None
        parameters = [x for place in places if (x := syntax.argument(self._call, place.value))]
        edits = [edit for node in parameters for edit in self._varying(node, program)]
        return self._caller.statement_with(edits) if len(parameters) == len(places) else None

    def _varying(self, parameter: ast.expr, program: Program) -> list[Edit]:
        name = ast.unparse(parameter)
        leaves = [
            axes
            for own, axes in self._blocks(program)
            if f"{own}.".startswith((f"{name}.", f"{name}["))
        ]
        has_functions = self._kind.endswith(_OF_EQUINOX)
        form = versions.spell_vary_leaves("…", self._axes, arrays_only=has_functions)
        is_unmarked = all(x.isdisjoint(self._axes) for x in leaves)
        if leaves and is_unmarked and not (has_functions or self._is_assigned(parameter)):
            form = versions.spell_vary("…", axes_as_python(self._axes))
        return syntax.around(parameter, form)

    def _is_assigned(self, parameter: ast.expr) -> bool:
        """As by each of several local steps, after the first of which it varies."""
        around = syntax.statements_around(self._caller.calls[0])
        loops = (x for x in around if isinstance(x, ast.For | ast.While))
        return any(syntax.names_bound_in(loop) & syntax.names_in(parameter) for loop in loops)

    def _blocks(self, program: Program) -> Iterator[tuple[str, frozenset[str]]]:
        """What is passed to a ``shard_map``, by name, with the axes along which it varies."""
        for (site, block), name in program.names.items():
            if site and site.primitive == "shard_map" and not program.sites.maker(block):
                yield name, versions.typed_varying(block.aval)
        outermost = [*self._caller.lineage()][-1]
        # A linear loss's gradient takes no block of its parameter, but a cell's header has all.
        if program.assignments and outermost.primitive == "shard_map" and not outermost.calls:
            for item in program.inputs:
                yield item.name, spec_axes(getattr(item.sharding, "spec", None))
