"""The arithmetic that the program asks for, before any is recomputed or repeated."""

from __future__ import annotations

import math

from shardbook.engine.interop import internals, jaxprs, kernels, versions
from shardbook.engine.interop.aliases import Equation, Jaxpr
from shardbook.model.mesh import MeshInfo


def groups_in(ragged_dot: Equation) -> int:
    """A dense form does the work of every group for every row."""
    numbers = ragged_dot.params["ragged_dot_dimension_numbers"]
    _, (batch, _) = numbers.dot_dimension_numbers
    return 1 if numbers.lhs_ragged_dimensions[0] in batch else ragged_dot.invars[2].aval.shape[-1]


def own_flops(equation: Equation) -> float:
    name, params = equation.primitive.name, equation.params
    if name == kernels.KERNEL:
        return (kernels.declared_cost(equation) or (0, 0))[0]
    if name not in ("dot_general", "conv_general_dilated", internals.RAGGED_DOT):
        return 0
    right, result = equation.invars[1].aval, equation.outvars[0].aval
    each = 8 if result.dtype.kind == "c" else 2
    if name == "conv_general_dilated":
        features = right.shape[params["dimension_numbers"].rhs_spec[0]] or 1
        return each * result.size * right.size / features / math.prod(params["lhs_dilation"])
    ragged = params.get("ragged_dot_dimension_numbers")
    (left_dims, dims), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    flops = each * result.size * math.prod(right.shape[dim] for dim in dims)
    is_split_sum = ragged and ragged.lhs_ragged_dimensions[0] in left_dims
    return flops / groups_in(equation) if is_split_sum else flops


def useful_flops(jaxpr: Jaxpr, mesh: MeshInfo) -> float:
    """Over all devices. A loop whose count is unknown counts once."""

    def inside(body: Jaxpr, manual: frozenset[str], is_checked: bool) -> float:
        flops = 0.0
        for equation in body.eqns:
            name, bodies, own = (
                equation.primitive.name,
                jaxprs.bodies(equation),
                own_flops(equation),
            )
            if not (own or bodies) or internals.is_recomputed(equation):
                continue
            if own:
                varying = (versions.typed_varying(atom.aval) for atom in equation.invars)
                differing = manual & frozenset().union(*varying) if is_checked else manual
                flops += own * mesh.size(map(str, differing))
            elif name == "shard_map":
                axes = manual | internals.manual_axes(equation)
                flops += inside(bodies[0], axes, equation.params["check_vma"])
            else:
                each = [inside(inner, manual, is_checked) for inner in bodies]
                times = equation.params["length"] if name == "scan" else 1
                flops += max(each) if name == "cond" else sum(each) * times
        return flops

    return inside(jaxprs.opened(jaxpr), frozenset(), True)
