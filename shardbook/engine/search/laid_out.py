"""A searched function under one layout, to be called."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from shardbook.engine import pipeline
from shardbook.engine.functions import Call, by_name
from shardbook.engine.interop import layouts, trees, versions
from shardbook.engine.interop.aliases import Array, PyTree
from shardbook.engine.interop.placing import Placing, PlacingJit, placed
from shardbook.engine.interop.trees import Split
from shardbook.engine.search.functions import Function, SearchedFunction, bare
from shardbook.engine.trace.program import Program
from shardbook.engine.trials import edits
from shardbook.model.changes import Pin, Respec
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import trimmed
from shardbook.model.notation import variable_of
from shardbook.model.search import Proposal


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _homes(results: Split, arguments: Mapping[str, PyTree]) -> dict[int, Any]:
    """The caller's own containers, for those that the function changed in place."""
    given, homes = trees.split(arguments), dict[int, Any]()
    for name in arguments.keys() & list(results.skeleton.roots)[1:]:
        new, old = ([x for x in s.skeleton.nodes if x.variable == name] for s in (results, given))
        pairs = zip(new, old) if len(new) == len(old) else zip(new[:1], old)
        homes |= {a.identity: given.containers[b.identity] for a, b in pairs}
    return homes


def _refs(program: Program) -> dict[str, Array]:
    return {item.name: item.ref for item in program.outputs if item.ref is not None}


def _runner(program: Program) -> Function:
    """It takes ``Ref``s where the program has their values, and updates them in place."""
    jitted, refs = program.jitted(program.jaxpr), _refs(program)
    if not refs:
        return jitted
    returned = program.outputs[: -len(refs)]

    def run(*values: Array) -> list[Array]:
        given = dict(zip((item.name for item in program.inputs), values))
        outputs = jitted(*(x[...] if name in refs else x for name, x in given.items()))
        for name, array in zip(refs, outputs[len(returned) :]):
            given[name][...] = array
        return outputs[: len(returned)]

    donated = [n for n, x in enumerate(program.inputs) if x.donated and x.name not in refs]
    return jax.jit(run, out_shardings=[x.sharding for x in returned], donate_argnums=donated)


class LaidOut:
    def __init__(self, searched: SearchedFunction, proposal: Proposal) -> None:
        self.searched, self.proposal = searched, proposal
        self.mesh = searched.mesh_for(proposal)
        self.specs = {(x.role, x.name): x.spec for x in proposal.changes if isinstance(x, Respec)}
        self.arguments = by_name(searched.function, searched.args, searched.kwargs)
        traced = {leaf.variable for leaf in searched.call.arguments.traced}
        self.static = [name for name in self.arguments if name not in traced]
        donated = (variable_of(item.name) for item in searched.program.inputs if item.donated)
        self.donated = list(dict.fromkeys(donated))

    def _sharding(self, role: str, name: str) -> NamedSharding:
        return NamedSharding(self.mesh, layouts.partition_spec(trimmed(self.specs[role, name])))

    def _shardings(self, role: str, split: Split) -> dict[str, PyTree]:
        shardings = (self._sharding(role, leaf.name) for leaf in split.traced)
        return split.skeleton.with_kept(lambda _: None).fill(shardings)

    @property
    def _by_leaf(self) -> dict[str, NamedSharding]:
        return {x.name: self._sharding("input", x.name) for x in self.searched.program.inputs}

    @property
    def in_shardings(self) -> tuple[PyTree, ...]:
        return tuple(self._shardings("input", self.searched.call.arguments).values())

    def positions(self, names: Sequence[str]) -> tuple[int, ...]:
        positional = list(self.arguments)[: len(self.searched.args)]
        return tuple(positional.index(name) for name in names if name in positional)

    @property
    def suits_jit(self) -> bool:
        """Whether ``jax.jit`` can take all of its arguments, and give all of its results."""
        _, arguments, results = self.searched.call
        return (
            all(leaf.variable in self.static for leaf in arguments.skeleton.kept)
            and all(_is_hashable(self.arguments[name]) for name in self.static)
            and not results.skeleton.kept
            and not _refs(self.searched.program)
            and len(results.skeleton.roots) == 1
        )

    def _traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Afresh, as ``jit`` would: the shapes, the static arguments or a global may differ."""
        searched, context = self.searched, self.searched.context
        with (
            pipeline.engaged(),
            versions.mesh_in_trace(context)
            if context
            else jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        ):
            call = searched.traced(*bare(args, kwargs), searched.typed(self.proposal))
            sites = call.program.sites.all
            for pin in (change for change in self.proposal.changes if isinstance(change, Pin)):
                if pin.site >= len(sites) or sites[pin.site].source != pin.source:
                    raise ShardbookError(
                        f"This call of {call.program.title} is another program than the one that "
                        "was searched.\nSearch again with these arguments."
                    )
            program = edits.changed(replace(call.program, mesh=self.mesh), self.proposal.changes)
        return call._replace(program=program)

    def _jitted(self) -> Function:
        searched = self.searched

        def call(*args: Any, **kwargs: Any) -> PyTree:
            program, _, results = self._traced(args, kwargs)
            given = by_name(searched.function, args, kwargs)
            found = trees.split(given, lambda leaf: layouts.is_jax_array(leaf.value)).traced
            arrays = {leaf.name: leaf.value for leaf in found}
            # JAX takes no in_shardings beside keyword arguments.
            place = jax.device_put if searched.kwargs else lambda array, _: array
            operands = (place(arrays[item.name], item.sharding) for item in program.inputs)
            outputs = program.evaluate(program.jaxpr, operands)
            return next(iter(results.skeleton.fill(outputs).values()))

        named = dict(zip(self.arguments, self.in_shardings))
        ends: dict[str, Any] = {
            "in_shardings": tuple(x for name, x in named.items() if name not in self.static)
        }
        jitted = jax.jit(
            functools.update_wrapper(call, searched.function, updated=()),
            **({} if searched.kwargs else ends),
            out_shardings=next(iter(self._shardings("output", searched.call.results).values())),
            static_argnums=self.positions(self.static),
            static_argnames=self.static,
            donate_argnums=self.positions(self.donated),
            donate_argnames=self.donated,
            compiler_options=searched.program.compiler_options or None,
        )
        return PlacingJit(jitted, self.mesh, self._by_leaf, named)

    def _around_a_jit(self) -> Function:
        """Only the arrays go through ``jit``, as with equinox's and flax's own."""
        searched, known = self.searched, list[tuple[object, Call, Function]]()

        def call(*args: Any, **kwargs: Any) -> PyTree:
            given = by_name(searched.function, args, kwargs)
            arrays = {leaf.name for leaf in searched.call.arguments.traced}
            found, skeleton, _ = trees.split(given, lambda leaf: leaf.name in arrays)
            types = [layouts.abstract(leaf.value) for leaf in found]
            key = skeleton.outline(), types, [leaf.value for leaf in skeleton.kept]
            if not known or known[0][0] != key:
                traced = self._traced(args, kwargs)
                known[:] = [(key, traced, _runner(traced.program))]
            _, (program, _, results), jitted = known[0]
            values = _refs(program) | {leaf.name: leaf.value for leaf in found}
            is_traced = any(isinstance(leaf.value, jax.core.Tracer) for leaf in found)
            with ExitStack() as stack:
                each = (
                    placed(x.sharding, values[x.name], is_traced=is_traced) for x in program.inputs
                )
                outputs = jitted(*map(stack.enter_context, each))
            filled = results.skeleton.fill(outputs, [None] * len(outputs), _homes(results, given))
            return next(iter(filled.values()))

        functools.update_wrapper(call, searched.function, updated=())
        return Placing(call, self.mesh, self._by_leaf)

    def function(self) -> Function:
        return self._jitted() if self.suits_jit else self._around_a_jit()
