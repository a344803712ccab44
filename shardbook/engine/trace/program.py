"""A traced program with named inputs and outputs: what a cell and ``explain`` both become."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import Mesh, Sharding

from shardbook.engine.interop import internals, jax_errors, jaxprs, layouts
from shardbook.engine.interop.aliases import Array, Jaxpr, Jitted, Var
from shardbook.engine.interop.placing import read_ref
from shardbook.engine.ops import taps
from shardbook.engine.trace import retyping, routes
from shardbook.engine.trace.dropped import unused_calls
from shardbook.engine.trace.expressions import Expressions
from shardbook.engine.trace.sites import Attribution, Site, Sites
from shardbook.engine.trace.vmaps import Vmaps
from shardbook.model.caller import Caller


@dataclass
class Input:
    name: str
    value: Array
    sharding: Sharding | None = None
    """Where it is placed; None leaves it to JAX."""
    optional: bool = False
    """Dropped if the program turns out not to read it."""
    donated: bool = False
    baked: bool = False
    """A constant of the program, not an argument."""
    declared: bool = False
    """Whether the function's own ``in_shardings`` place it."""
    unread: bool = False
    """A ``Ref`` whose shape is enough."""

    @property
    def format(self) -> Any:
        """Its sharding, with its own order in memory if it stays where it is."""
        stays = getattr(self.value, "sharding", None) == self.sharding
        return layouts.in_order(self.sharding, layouts.own_order(self.value) if stays else None)

    @classmethod
    def constant(cls, value: Array, name: str = "") -> Input:
        # A copy, since the user may change the original, and JAX finds its own by identity.
        return cls(name, value if isinstance(value, jax.Array) else np.array(value), baked=True)


def committed(inputs: Sequence[Input]) -> dict[str, Sharding]:
    return {item.name: item.sharding for item in inputs if item.sharding}


@dataclass
class Output:
    name: str
    sharding: Sharding | None = None
    asked: bool = False
    """Whether the user chose its sharding."""
    reads_inputs: bool = True
    state_of: str | None = None
    ref: Array = None
    """The user's ``Ref``, if this is its final value."""
    order: layouts.MemoryOrder | None = None


@dataclass
class Program:
    title: str
    sites: Sites
    inputs: list[Input]
    outputs: list[Output]
    mesh: Mesh | None
    constants: dict[Var, Array]
    lacks_devices: bool = False
    """Only an abstract mesh is named, so JAX must be told of the simulated one."""
    sets_mesh: bool = False
    """Whether it is compiled and run under ``jax.set_mesh(mesh)``, or under the caller's."""
    compiler_options: dict[str, Any] = field(default_factory=dict)
    constant_names: dict[Var, str] = field(default_factory=dict)
    dropped: Sequence[Site] = ()
    """Constraints and collectives whose results nothing takes. They are not among its sites."""
    with_losses: Program | None = None
    """With its dead code and no values, if ``grad`` has left a sum under ``shard_map`` unused."""
    is_jitted: bool = False
    """Whether the user's own ``jit`` says what is donated."""
    has_static_arguments: bool = False
    title_in_code: str = "f"
    """What a fix writes for the function."""
    caller: Caller = field(default_factory=Caller)
    is_passing: bool = False
    """One of a search's many, which is worth neither a place in the cache nor a proposal."""

    @classmethod
    def build(
        cls,
        title: str,
        closed: Jaxpr,
        inputs: list[Input],
        outputs: list[Output],
        mesh: Mesh | None,
        constant: Callable[[Array], Input],
        attribution: Attribution,
    ) -> Program:
        """``constant`` decides how each value that the trace closed over enters the program."""
        jaxpr = internals.constants_as_inputs(closed)
        inputs = [*map(constant, closed.consts), *inputs]
        kept, dropped = [not item.optional for item in inputs], unused_calls(jaxpr, attribution)
        live, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(outputs), instantiate=kept)
        with_losses = None
        if _drops_a_sum(jaxpr, live):
            bare = [Input(x.name, None) for x in inputs], [Output(x.name) for x in outputs]
            with_losses = cls(title, Sites(jaxpr, attribution), *bare, mesh, {})
        jaxpr, inputs = live, [item for item, is_used in zip(inputs, used) if is_used]
        if (plain := jaxprs.with_calls_opened(jaxpr)) is not None:
            jaxpr = internals.constants_as_inputs(plain)
            inputs = [*map(Input.constant, plain.consts), *inputs]
        if any(layouts.is_ref(item.value) for item in inputs):
            jaxpr, inputs, outputs = _with_refs_by_value(jaxpr, inputs, outputs)
        baked = {v: item for v, item in zip(jaxpr.invars, inputs) if item.baked}
        arguments = [item for item in inputs if not item.baked]
        values = {v: item.value for v, item in baked.items()}
        names = {v: item.name or f"constant[{n}]" for n, (v, item) in enumerate(baked.items())}
        sites = Sites(retyping.with_sound_types(jaxpr), attribution)
        routes.refuse_impossible(sites.all)
        program = cls(title, sites, arguments, outputs, mesh, values, constant_names=names)
        return replace(program, dropped=dropped, with_losses=with_losses)

    def without_outputs(self, dropped: Container[int]) -> Program:
        def kept(items: Sequence[Any]) -> list[Any]:
            return [item for number, item in enumerate(items) if number not in dropped]

        sites = copy.copy(self.sites)
        sites.jaxpr = self.jaxpr.replace(outvars=kept(self.jaxpr.outvars))
        return replace(self, sites=sites, outputs=kept(self.outputs))

    def without_data(self) -> Program:
        """Shapes in place of its arguments, so that it keeps none alive."""
        inputs = [
            replace(x, value=shape) for x, shape in zip(self.inputs, self.abstract_arguments())
        ]
        outputs = [replace(x, ref=None if x.ref is None else True) for x in self.outputs]
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def jaxpr(self) -> Jaxpr:
        return self.sites.jaxpr

    @cached_property
    def input_variables(self) -> list[Var]:
        return [variable for variable in self.jaxpr.invars if variable not in self.constants]

    @cached_property
    def expressions(self) -> Expressions:
        return Expressions(self.sites)

    @cached_property
    def vmaps(self) -> Vmaps:
        return Vmaps(self.expressions)

    @cached_property
    def assignments(self) -> list[Site]:
        """The taps on the values that a cell's lines assigned."""
        return [s for s in self.sites.all if isinstance(taps.tap_of(s.equation), taps.Named)]

    @property
    def outline(self) -> bytes:
        """A digest of its operations and their shapes."""
        steps = [
            (site.primitive, [getattr(v.aval, "shape", None) for v in site.equation.outvars])
            for site in self.sites.all
        ]
        return hashlib.sha256(repr(steps).encode()).digest()

    @cached_property
    def constant_bytes(self) -> int:
        """What it closes over, and so what keeping it would keep."""
        constants = [*self.constants.values(), *jaxprs.constants(self.jaxpr)]
        return sum(getattr(constant, "nbytes", 0) for constant in constants)

    @property
    def has_shows(self) -> bool:
        found = (taps.tap_of(site.equation) for site in self.sites.all)
        return any(tap and not isinstance(tap, taps.Named) for tap in found)

    @cached_property
    def names(self) -> dict[tuple[Site | None, Var], str]:
        """What the user calls each variable, in the body of each site."""
        pairs = [(v, item.name) for v, item in zip(self.input_variables, self.inputs)]
        pairs += [(s.equation.invars[0], s.equation.params["tap"].name) for s in self.assignments]
        pairs += [(v, item.name) for v, item in zip(self.jaxpr.outvars, self.outputs)]
        return self.sites.spread_names({v: n for v, n in reversed(pairs) if jaxprs.is_variable(v)})

    def name_of(self, site: Site | None, *variables: Var) -> str:
        """The name of the first that has one, where ``site`` is."""
        places = [*(outer.parent for outer in (site.lineage() if site else ())), None]
        keys = ((place, v) for v in filter(jaxprs.is_variable, variables) for place in places)
        return next((self.names[key] for key in keys if key in self.names), "")

    @contextmanager
    def in_mesh(self) -> Iterator[None]:
        """Surrounds every call to JAX on its behalf."""
        with (
            jax.set_mesh(self.mesh) if self.sets_mesh or self.lacks_devices else nullcontext(),
            jax_errors.with_names(self.title, [item.name for item in self.inputs]),
        ):
            yield

    def abstract_arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                v.aval.shape, v.aval.dtype, sharding=item.format, weak_type=v.aval.weak_type
            )
            for v, item in zip(self.input_variables, self.inputs)
        ]

    def evaluate(self, jaxpr: Jaxpr, arguments: Iterable[Array]) -> list[Array]:
        """``jaxpr`` is a rewriting of this program's."""
        supply, constants = iter(arguments), self.constants
        operands = (constants[v] if v in constants else next(supply) for v in jaxpr.invars)
        return list(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*operands))

    def jitted(self, jaxpr: Jaxpr, *, results: bool = True) -> Jitted:
        """``evaluate``, under the program's own shardings."""

        def shardbook_program(*shardbook_inputs: Array) -> Sequence[Array]:
            values = self.evaluate(jaxpr, shardbook_inputs)
            return values if results else []

        if not results:
            return jax.jit(shardbook_program)
        return jax.jit(
            shardbook_program,
            out_shardings=[layouts.in_order(item.sharding, item.order) for item in self.outputs],
            donate_argnums=[number for number, item in enumerate(self.inputs) if item.donated],
        )


def _drops_a_sum(whole: Jaxpr, live: Jaxpr) -> bool:
    def sums(jaxpr: Jaxpr) -> int:
        maps = (x for x in jaxprs.walk(jaxpr) if x.primitive.name == "shard_map")
        names = (internals.public_name(x.primitive.name) for m in maps for x in jaxprs.inside(m))
        return sum(name in ("psum", "reduce_sum") for name in names)

    count = sums(whole)
    return (
        bool(count) and count > sums(live) and any(map(internals.is_transposed, jaxprs.walk(live)))
    )


def _with_refs_by_value(
    jaxpr: Jaxpr, inputs: list[Input], outputs: list[Output]
) -> tuple[Jaxpr, list[Input], list[Output]]:
    """Each ``Ref`` becomes a donated input and an output, as it does in the compiler.

    The program can then be run twice, and changes nothing of the user's.
    """
    refs = [number for number, item in enumerate(inputs) if layouts.is_ref(item.value)]

    def run(*values: Array) -> list[Array]:
        operands = [jax.new_ref(x) if number in refs else x for number, x in enumerate(values)]
        results = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*operands)
        return [*results, *(jax.ref.freeze(operands[number]) for number in refs)]

    closed = jax.make_jaxpr(run)(*(getattr(v.aval, "inner_aval", v.aval) for v in jaxpr.invars))
    inputs, outputs = list(inputs), list(outputs)
    for number in refs:
        item, ref = inputs[number], inputs[number].value
        if item.unread or isinstance(ref, jax.ShapeDtypeStruct):
            value = jax.ShapeDtypeStruct(ref.shape, ref.dtype, sharding=ref.sharding)
        else:
            value = read_ref(ref)
        inputs[number] = replace(item, value=value, donated=True)
        outputs.append(Output(item.name, item.sharding, ref=ref))
    constants = map(Input.constant, closed.consts)
    return internals.constants_as_inputs(closed), [*constants, *inputs], outputs
