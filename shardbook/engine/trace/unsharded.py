"""A traced program with its shardings taken out, so that it need not be traced again."""

from __future__ import annotations

from dataclasses import replace

import jax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from shardbook.engine.interop import devices, internals, jaxprs, specs
from shardbook.engine.interop.aliases import Array, Aval, Equation, Jaxpr
from shardbook.engine.ops.alike import alike_p
from shardbook.engine.trace.program import Input, Program
from shardbook.engine.trace.retracing import Retracing

_PLACING = internals.PLACING | {alike_p.name}


class _Unsharding(Retracing):
    def apply(self, equation: Equation, operands: list[Array]) -> list[Array]:
        name = equation.primitive.name
        if name in _PLACING:
            return operands
        if name == "shard_map":
            if self._mesh.explicit_axes:
                operands = list(map(self._resharded, operands, equation.params["in_specs"]))
            results = jaxprs.apply(equation, operands)
            return [self._resharded(result, PartitionSpec()) for result in results]
        return super().apply(equation, operands)

    def _resharded(self, value: Array, spec: PartitionSpec) -> Array:
        explicit = frozenset(self._mesh.explicit_axes)
        return jax.sharding.reshard(value, specs.restricted(spec, explicit)) if explicit else value

    def typed(self, aval: Aval) -> jax.ShapeDtypeStruct:
        whole = NamedSharding(self._mesh.abstract_mesh, PartitionSpec())
        is_ref = isinstance(aval, jax.ref.AbstractRef)
        facts = {"sharding": whole, "weak_type": aval.weak_type, "is_ref": is_ref}
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, **facts)


def unsharded(program: Program, jaxpr: Jaxpr) -> Program:
    """``jaxpr``, a rewriting of the program's, on one device.

    A ``shard_map``'s body is traced for its own mesh. If there is one, it stays as it is, and
    every device computes all the rest.
    """
    assert program.mesh
    mesh = program.mesh
    if not any(site.primitive == "shard_map" for site in program.sites.all):
        mesh = devices.reshaped(mesh, (1,) * len(mesh.axis_names))
    with jax.set_mesh(mesh):
        closed = _Unsharding(mesh).retraced(core.ClosedJaxpr(jaxpr, []))
    whole, supply = NamedSharding(mesh, PartitionSpec()), iter(program.inputs)
    inputs = [
        Input("", program.constants[v], baked=True)
        if v in program.constants
        else replace(next(supply), sharding=whole, optional=False, donated=False)
        for v in jaxpr.invars
    ]
    outputs = [replace(item, sharding=whole) for item in program.outputs]
    attribution = program.sites.attribution
    built = Program.build(program.title, closed, inputs, outputs, mesh, Input.constant, attribution)
    return replace(built, sets_mesh=True)
