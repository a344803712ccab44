"""Which input's dimension each dimension of each variable comes from."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardbook.engine.interop import dimensions, internals, jaxprs, layouts
from shardbook.engine.interop.aliases import Equation, Var
from shardbook.engine.interop.dimensions import Marks, bits, shape_of, union
from shardbook.engine.read.propagation import Propagation
from shardbook.engine.read.useful_work import own_flops
from shardbook.engine.trace.expressions import is_transposed
from shardbook.engine.trace.program import Program
from shardbook.engine.trace.sites import Site
from shardbook.model.changes import Constrain, Respec
from shardbook.model.layout import Spec, with_axes
from shardbook.model.notation import variable_of
from shardbook.model.record import Record


class Origin(NamedTuple):
    name: str
    dim: int
    spec: Spec
    """The whole input's."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.spec[self.dim]

    def given(self, axes: Sequence[str]) -> Respec:
        """Its input, with these axes on this dimension."""
        return Respec("input", self.name, with_axes(self.spec, self.dim, axes))


class MadeBatch(NamedTuple):
    """Rows that the program makes, or is first to split. As an origin, they have no siblings."""

    name: str
    variable: Var
    dim: int
    axes: tuple[str, ...]
    constraint: Callable[[tuple[str, ...]], Constrain | None] = lambda _: None
    """One that splits it over these axes where it starts, if nothing does yet."""


class Origins:
    """An origin is known by its number, which is its bit in a variable's marks."""

    def __init__(
        self,
        program: Program,
        record: Record,
        propagation: Propagation,
        made: MadeBatch | None = None,
    ) -> None:
        self.program, self.mesh, self.propagation = program, record.mesh, propagation
        self.all: list[Origin] = []
        self.split_over = {axis: 0 for axis, size in record.mesh.shape.items() if size > 1}
        self.is_typed = set(self.split_over) <= set(record.mesh.explicit)
        """Whether every axis is Explicit. A reshard says nothing of Auto axes."""
        self.asking = internals.RESHARD if self.is_typed else internals.CONSTRAINT
        self._marks: dict[Var, Marks] = {}
        self.shapes = {value.name: value.shape for value in record.with_role("input")}
        for variable, value in zip(program.input_variables, record.with_role("input")):
            spec = value.layout and value.layout.spec or ((),) * len(value.shape)
            self._marks[variable] = self._added(value.name, spec)
        self.made = made
        if made:
            self._added(made.name, (made.axes,))
            self.shapes[made.name] = (shape_of(made.variable)[made.dim],)
        self.site_of = {id(site.equation): site for site in program.sites.all}
        self.contracted = self.needed_whole = 0
        """Those that the forward pass sums over; and of them, those whose split it cannot use."""
        self.kept_apart = 0
        """Those along which it multiplies matrix by matrix, as for heads or experts."""
        self.work: dict[Var, float] = {}
        """The FLOP of each product of the forward pass, by its result."""
        self.has_gradients = False
        dimensions.follow(program.jaxpr, list(map(self.of, program.jaxpr.invars)), self._visit)

    def _added(self, name: str, spec: Spec) -> Marks:
        marks = tuple(1 << len(self.all) + dim for dim in range(len(spec)))
        for dim, axes in enumerate(spec):
            for axis in self.split_over.keys() & axes:
                self.split_over[axis] |= marks[dim]
            self.all.append(Origin(name, dim, spec))
        return marks

    def is_made(self, origin: Origin) -> bool:
        """No spec of an argument can change it."""
        return self.made is not None and origin.name == self.made.name

    def _visit(self, equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        if (made := self.made) and made.variable in equation.outvars[:1]:
            own = 1 << len(self.all) - 1
            results[0] = tuple(x | own if n == made.dim else x for n, x in enumerate(results[0]))
        for atom, marks in zip((*equation.invars, *equation.outvars), (*operands, *results)):
            if any(marks) and jaxprs.is_variable(atom):
                self._marks[atom] = marks
        site = self.site_of.get(id(equation))
        self.has_gradients |= bool(site and site.backward)
        if (flops := own_flops(equation)) and not (site and site.backward):
            # An optimizer's own products say nothing of which dimension is the batch.
            if not (self.has_gradients and self.inputs_in_all(itertools.chain(*operands))):
                self.work[equation.outvars[0]] = flops
            if equation.primitive.name == "dot_general":
                summed, kept = dimensions.paired(equation)
                for left, right in summed:
                    self._contract(operands[0][left], operands[1][right])
                self.kept_apart |= union(operands[0][a] | operands[1][b] for a, b in kept)

    def _contract(self, left: int, right: int) -> None:
        self.contracted |= left | right
        for split in self.split_over.values():
            if left & right & split or not (left & split and right & split):
                self.needed_whole |= (left | right) & split

    def widened(self, origin: Origin, axes: Sequence[str]) -> Respec:
        """With these axes too, and all in the mesh's order, as other specs mostly have them."""
        return origin.given(self.mesh.ordered((*origin.axes, *axes)))

    def of(self, atom: Var) -> Marks:
        known = jaxprs.is_variable(atom) and self._marks.get(atom)
        return known or (0,) * len(shape_of(atom))

    def meeting(self, origin: int) -> int:
        """This mask, and the origins that share a dimension of any variable with it."""
        return union(mask for marks in self._marks.values() for mask in marks if mask & origin)

    def inputs_in_all(self, masks: Iterable[int]) -> set[str]:
        """The names of those that have an origin in every mask."""
        names = [{self.all[number].name for number in bits(mask)} for mask in masks]
        return set.intersection(*names or [set()])

    def name_of(self, site: Site | None, *variables: Var) -> str:
        called = map(self.program.expressions.called, variables)
        behind = (self.propagation.origin(v)[0] for v in filter(jaxprs.is_variable, variables))
        name = self.program.name_of(site, *variables) or next(filter(None, called), "")
        return name or self.program.name_of(site, *behind) or self._as_a_gradient(site, variables)

    def _as_a_gradient(self, site: Site | None, variables: Sequence[Var]) -> str:
        expressions, own = self.program.expressions, list(filter(jaxprs.is_variable, variables))
        for at in site.calls if site and is_transposed(site) else ():
            if any(variable in own for _, variable in expressions.cotangents(at)):
                values = (expressions.called(value) for _, value in expressions.every_value(at))
                return next((f"the gradient of {name}" for name in values if name), "")
        return ""

    def as_given(self, site: Site, variable: Var, dim: int) -> tuple[Var, int]:
        """As the user's call has them, before JAX transposes or casts the array inside it."""
        while (maker := self.program.sites.producer.get(variable)) and maker.calls == site.calls:
            if maker.primitive not in internals.RELABELLING:
                break
            links = {new: old for old, new in dimensions.links(maker.equation, 0, variable)}
            if dim not in links:
                break
            variable, dim = maker.equation.invars[0], links[dim]
        return variable, dim

    def named_dim(self, site: Site, variable: Var, dim: int) -> int:
        return self.as_named(site, variable, dim)[1]

    def as_named(self, site: Site, variable: Var, dim: int) -> tuple[Var, int]:
        """A transposed or reshaped array goes by the name of another. This is that one."""
        program, name = self.program, self.program.name_of(site, variable)
        own = self.of(variable)[dim]
        while (maker := program.sites.producer.get(variable)) and name:
            is_relabelled = maker.primitive in internals.RELABELLING
            if not (is_relabelled and program.name_of(site, maker.equation.invars[0]) == name):
                break
            links = {new: old for old, new in dimensions.links(maker.equation, 0, variable)}
            variable, dim = maker.equation.invars[0], links.get(dim, dim)
        return variable, next((at for at, mask in enumerate(self.of(variable)) if mask & own), dim)

    @cached_property
    def _rank(self) -> list[tuple[float, ...]]:
        """A batch is never summed over, and runs through all the work. A weight's stops short."""
        work, sizes = Counter[int](), Counter[int]()
        for variable, marks in self._marks.items():
            for mask in filter(None, marks):
                sizes[mask] += variable.aval.size
                work[mask] += int(self.work.get(variable, 0))
        totals = [[0, 0] for _ in self.all]
        for mask, size in sizes.items():
            for number in bits(mask):
                totals[number][0] += work[mask]
                totals[number][1] += size
        return [
            (flops and not self.contracted >> n & 1, flops, -origin.dim, size, -n)
            for n, (origin, (flops, size)) in enumerate(zip(self.all, totals))
        ]

    def best(self, mask: int) -> int | None:
        return max(bits(mask), key=self._rank.__getitem__, default=None)

    def by_rank(self, marks: Marks) -> list[int]:
        """An array's dimensions, the likeliest to be a batch first."""
        found = {dim: self.best(mask) for dim, mask in enumerate(marks)}
        known = {dim: self._rank[n] for dim, n in found.items() if n is not None}
        return sorted(found, key=lambda dim: known.get(dim, (2,) if dim == 0 else ()))[::-1]

    @cached_property
    def batches(self) -> dict[str, int]:
        """For each axis that splits a batch, that origin as a mask."""
        best = {axis: self.best(mask) for axis, mask in self.split_over.items()}
        masks = {axis: 1 << number for axis, number in best.items() if number is not None}
        return {axis: mask for axis, mask in masks.items() if not mask & self.contracted}

    @cached_property
    def _in_products(self) -> list[int]:
        return [union(self.of(result)) for result in self.work]

    @property
    def in_results(self) -> int:
        """Those that the result of a product has."""
        return union(self._in_products)

    def _products(self, mask: int) -> int:
        """How many of their results have one of these origins."""
        return sum(1 for marks in self._in_products if marks & mask)

    @cached_property
    def entries(self) -> list[tuple[str, ...]]:
        """The axes of each dimension that is split, once each, those with most devices first."""
        found = dict.fromkeys(x.axes for x in self.all if self.mesh.size(x.axes) > 1)
        return sorted(found, key=lambda axes: -self.mesh.size(axes))

    def splits_a_batch(self, axis: str) -> bool:
        """A vocabulary is never summed over either, but reaches only one product."""
        is_main = bool(self.split_over[axis] & self.of_activations)
        return is_main or self._products(self.batches.get(axis, 0)) > 1

    def is_weight(self, atom: Var, axis: str) -> bool:
        """Whether it is shown to be stored in parts over the axis of a batch that it is not of."""
        batch, marks = self.batches.get(axis, 0), list(filter(None, self.of(atom)))
        own = union(1 << origin for over, _, origin in self.claims(atom) if over == axis)
        # A vocabulary or a cache's rows are never summed over either, but reach less of the work.
        reach = self._products(batch)
        if not (own and reach) or reach < self._products(self.of_activations):
            return False
        if union(marks) & (batch | self.of_activations) or not self.inputs_in_all(marks):
            return False
        # Otherwise it could as well be a second batch, or a data set from which one is drawn.
        is_last_layer = self._products(own) == 1 < reach
        return bool(own & self.contracted) or is_last_layer or self._is_a_table(own)

    def looks_up_a_weight(self, site: Site, table: Var, dim: int) -> bool:
        is_a_lookup = internals.operation_name(site.equation) in ("gather", "take")
        mask = self.of(table)[dim]
        return is_a_lookup and not mask & self.of_activations and self._is_a_table(mask)

    def _ends_the_backward_pass(self, site: Site) -> bool:
        """The gradient of a graph's features goes on into an earlier layer. A table's does not."""
        user = self.program.expressions.only_user(site, site.equation.outvars[0])
        if not (user and user.backward) or user is site.parent:
            return True
        is_handed_on = user.primitive in {*internals.RELABELLING, "add_any", "scatter-add"}
        return is_handed_on and self._ends_the_backward_pass(user)

    def _is_a_table(self, mask: int) -> bool:
        """Its lookup has a gradient, or its pytree has another leaf that a product sums over."""
        name = self.all[next(bits(mask))].name
        scatters = (
            x for x in self.program.sites.all if x.backward and x.primitive == "scatter-add"
        )
        alike = (x for x in scatters if shape_of(x.equation.outvars[0]) == self.shapes[name])
        if any(map(self._ends_the_backward_pass, alike)):
            return True
        summed = {self.all[number].name for number in bits(self.contracted)}
        # The columns of a data set have its rows too.
        others = (x for x in summed if self.shapes[x][:1] != self.shapes[name][:1])
        return variable_of(name) in map(variable_of, others)

    @cached_property
    def of_activations(self) -> int:
        return 1 << (self.best((1 << len(self.all)) - 1) or 0)

    def is_activation(self, atom: Var, axis: str) -> bool:
        wanted = self.of_activations | self.batches.get(axis, 0)
        return any(mask & wanted for mask in self.of(atom))

    def claims(self, atom: Var, *, even: bool = True) -> Iterator[tuple[str, int, int]]:
        """The splits that it would inherit from the inputs: each axis, dimension and origin."""
        marks, shape, manual = self.of(atom), shape_of(atom), layouts.manual_axes(atom.aval)
        for axis, split in self.split_over.items():
            if axis not in manual and (wanted := self.best(union(marks) & split)) is not None:
                dim = next(dim for dim, mask in enumerate(marks) if mask >> wanted & 1)
                if not even or shape[dim] % self._parts(wanted, axis, manual) == 0:
                    yield axis, dim, wanted

    def _parts(self, origin: int, axis: str, manual: frozenset[str]) -> int:
        """How many blocks a dimension needs for this axis, and those ahead of it in the spec."""
        axes = self.all[origin].axes
        return self.mesh.size(x for x in axes[: axes.index(axis) + 1] if x not in manual)

    def typed_axes(self, variable: Var) -> set[str]:
        return layouts.typed_axes(variable.aval, self.mesh.explicit)

    def inherited(self, atom: Var, *, even: bool = True) -> Spec:
        claims = sorted(self.claims(atom, even=even), key=self._major_first)
        return tuple(
            tuple(axis for axis, at, _ in claims if at == dim) for dim in range(len(shape_of(atom)))
        )

    @cached_property
    def _meant(self) -> dict[Var, Marks]:
        """Here the marks are axes, from the inputs' specs and then from each constraint's."""
        found: dict[Var, Marks] = {}
        asking = {internals.CONSTRAINT, self.asking}

        def mask(axes: Sequence[str]) -> int:
            return union(1 << self.mesh.axes.index(x) for x in axes if x in self.mesh.axes)

        def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
            site = self.site_of.get(id(equation))
            if site and site.primitive in asking and not site.backward:
                free = layouts.open_dims(equation)
                asked = dict(enumerate(map(mask, site.asked or ())))
                results[0] = tuple(
                    old if dim in free else asked.get(dim, old)
                    for dim, old in enumerate(results[0])
                )
            pairs = zip((*equation.invars, *equation.outvars), (*operands, *results))
            found.update((atom, marks) for atom, marks in pairs if jaxprs.is_variable(atom))

        if any(site.primitive in asking for site in self.program.sites.all):
            jaxpr = self.program.jaxpr
            specs = (self.inherited(v, even=False) for v in jaxpr.invars)
            dimensions.follow(jaxpr, [tuple(map(mask, spec)) for spec in specs], visit)
        return found

    def keeps(self, variable: Var, axis: str, dim: int) -> bool:
        """Whether no constraint on the way has given up a split that it would inherit."""
        marks = self._meant.get(variable)
        return not marks or bool(marks[dim] >> self.mesh.axes.index(axis) & 1)

    def kept(self, variable: Var) -> Spec:
        entries = enumerate(self.inherited(variable))
        return tuple(tuple(x for x in axes if self.keeps(variable, x, n)) for n, axes in entries)

    def placed(self, variable: Var) -> Spec:
        """As the compiler has it, which may be a split that no input's dimension carries there."""
        source, maker = self.propagation.origin(variable)
        if not (maker and (spec := self.propagation.spec_of(source, maker))):
            return self.inherited(variable)
        # A gather that follows a constraint at once can carry the constraint's mark.
        return spec if any(spec) else maker.asked or spec

    def splits_at(self, site: Site, axes: Sequence[str]) -> list[tuple[Var, int]]:
        """Each operand that is placed over any of these axes, with that dimension."""
        return [
            (variable, dim)
            for variable in filter(jaxprs.is_variable, site.equation.invars)
            for dim, entry in enumerate(self.placed(variable))
            if set(entry) & set(axes)
        ]

    def earlier_split(self, parent: Site | None, variable: Var, axes: Sequence[str]) -> int | None:
        """The dimension that these split before it was transposed, cast, or handed to a body."""
        dims = (dim for dim, entry in enumerate(self.placed(variable)) if set(entry) & set(axes))
        if (dim := next(dims, None)) is not None:
            return dim
        if maker := self.program.sites.maker(variable):
            if maker.primitive not in ("transpose", "convert_element_type"):
                return None
            dim = self.earlier_split(parent, maker.equation.invars[0], axes)
            return None if dim is None else dict(dimensions.links(maker.equation, 0, variable))[dim]
        if not parent:
            return None
        for body in jaxprs.bodies(parent.equation):
            for own, given in zip(body.invars, jaxprs.operands_of(parent.equation, body)):
                if own is variable and shape_of(given) == shape_of(own):
                    return self.earlier_split(parent.parent, given, axes)
        return None

    def _major_first(self, claim: tuple[str, int, int]) -> int:
        origin = self.all[claim[2]]
        return origin.axes.index(claim[0])
