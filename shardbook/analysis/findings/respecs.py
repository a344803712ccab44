"""Other specs for the arguments and results, which several rules suggest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from shardbook.analysis.findings.draft import placed
from shardbook.analysis.findings.mirrors import counterparts, stem_of, weights_by_state
from shardbook.model.changes import Remedy, Respec
from shardbook.model.layout import Layout, Spec, axes_in, divides, with_axes
from shardbook.model.mesh import MeshInfo
from shardbook.model.notation import variable_of
from shardbook.model.record import Record, Value

LARGE_BYTES = 2**20
Placed = tuple[Value, Layout]


def unused_axes(spec: Spec | None, mesh: MeshInfo) -> list[str]:
    """Those along which an array with this spec is copied."""
    used = axes_in(spec)
    return [axis for axis, size in mesh.shape.items() if size > 1 and axis not in used]


def ways_to_split(layout: Layout, axes: Sequence[str], mesh: MeshInfo) -> list[Spec]:
    """With these axes on one more dimension, the first that they divide first."""
    spec = layout.spec or ((),) * len(layout.shape)
    each = (with_axes(spec, dim, axes) for dim in range(len(spec)))
    return [new for new in each if axes and new != spec and divides(new, layout.shape, mesh)]


def usual_axes(layouts: Iterable[Layout]) -> tuple[str, ...]:
    """Those that split most of them."""
    return Counter(tuple(axes_in(x.spec)) for x in layouts).most_common(1)[0][0]


def unreached(record: Record) -> list[Placed]:
    """The outputs that are whole, as neither an input's split nor a spec reaches them."""
    return [
        (value, layout)
        for value, layout in placed(record.with_role("output"))
        if not (value.reads_inputs or value.state_of or layout.is_split) and value.requested is None
    ]


def respecified(specs: dict[str, Spec]) -> Remedy:
    return tuple(Respec("input", name, spec) for name, spec in specs.items())


def in_every_layer(remedy: Remedy, record: Record) -> Remedy:
    """With each weight's like in other layers, whose products the first one's mistake may hide."""
    inputs = placed(record.with_role("input"))
    kinds = {value.name: (stem_of(value), value.shape, its.spec) for value, its in inputs}
    given = {x.name: x.spec for x in remedy if isinstance(x, Respec) and x.name in kinds}
    specs = {kinds[name]: spec for name, spec in given.items() if name != variable_of(name)}
    others = {name: specs[x] for name, x in kinds.items() if x in specs and name not in given}
    return remedy + respecified(others)


def with_their_state(remedy: Remedy, record: Record) -> Remedy:
    """An input takes along the optimizer state that is split as it is, and the output that
    replaces it, or is its gradient, under a spec of its own."""
    given = {(x.role, x.name): x.spec for x in remedy if isinstance(x, Respec)}
    if not (specs := {name: spec for (role, name), spec in given.items() if role == "input"}):
        return remedy
    now = {value.name: layout.spec for value, layout in placed(record.with_role("input"))}
    for name, weight in weights_by_state(record).items():
        if weight.name in specs and now.get(name) == now.get(weight.name):
            specs.setdefault(name, specs[weight.name])
    asked = {
        v.name: (v, x) for v, x in placed(record.with_role("output")) if v.requested is not None
    }
    leaves = (v for v in record.with_role("input") if v.name != v.variable)
    alike = counterparts((v for v, _ in asked.values()), leaves).items()
    follows = {name: v.name for name, v in alike if asked[name][1].spec == now.get(v.name)}
    follows |= {name: v.state_of for name, (v, _) in asked.items() if v.state_of}
    outputs = (Respec("output", name, specs[x]) for name, x in follows.items() if x in specs)
    inputs = (Respec("input", name, spec) for name, spec in specs.items())
    return (*remedy, *(x for x in (*inputs, *outputs) if (x.role, x.name) not in given))
