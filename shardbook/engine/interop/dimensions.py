"""Follows dimensions through a jaxpr: which of a result's are which of an operand's."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Equation, Jaxpr, Var

Marks = tuple[int, ...]
"""For each dimension of an array, a bit for everything that it comes from."""
Pairs = Iterable[tuple[int, int]]
"""An operand's dimension, and the result's that it becomes."""
Shape = tuple[int, ...]
Visit = Callable[[Equation, list[Marks], list[Marks]], None]
"""Sees an equation with the marks of its operands and results. It may change the results'."""

_ALONG = {
    "sort": "dimension",
    "concatenate": "dimension",
    "rev": "dimensions",
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), "axis"),
}
"""Primitives that keep the rank but work along some dimensions, and the parameter with those."""
_STACKING = {
    "stack": "axis",
    "unstack": "axis",
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), "scatter_dimension"),
    **dict.fromkeys(
        ("all_gather", "all_gather_invariant", "all_gather_reduced"), "all_gather_dimension"
    ),
}
"""Those that may add or take away one dimension, and the parameter with that."""
BY_ELEMENT = frozenset(
    {"add", "add_any", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "complex"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n", "clamp"}
    | {"neg", "abs", "sign", "floor", "ceil", "round", "is_finite", "real", "imag", "conj"}
    | {"square", "integer_pow", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"}
    | {"sin", "cos", "tan", "sinh", "cosh", "tanh", "logistic", "erf", "erfc", "erf_inv"}
    | {"shift_left", "shift_right_logical", "shift_right_arithmetic", "convert_element_type"}
)
FACTORIZING = frozenset(
    {"cholesky", "eig", "eigh", "lu", "qr", "geqrf", "svd", "triangular_solve"}
    | {"householder_product"}
)
ON_MATRICES = FACTORIZING | {internals.SOLVE}
"""That one also stands around an iterative solver, whose products are shared."""


def shape_of(atom: Var) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def marked(variable: Var, dim: int) -> Marks:
    return tuple(int(at == dim) for at in range(len(shape_of(variable))))


def bytes_of(atom: Var) -> int:
    return math.prod(shape_of(atom)) * atom.aval.dtype.itemsize


def _in_order(before: Shape, after: Shape) -> Pairs:
    """Dimensions of equal size: in place if the ranks agree, else each with the next that fits."""
    if len(before) == len(after):
        return [(dim, dim) for dim in range(len(before)) if before[dim] == after[dim]]
    pairs, start = [], 0
    for dim, size in enumerate(before):
        if size in after[start:]:
            start = after.index(size, start) + 1
            pairs.append((dim, start - 1))
    return pairs


def _without(rank: int, dims: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)) - set(dims))


def _reshaped(before: Shape, after: Shape) -> Pairs:
    """A split survives in the major part of a dimension that is merged or cut."""
    starts = {math.prod(after[:dim]): dim for dim, size in enumerate(after) if size > 1}
    found = ((dim, starts.get(math.prod(before[:dim]))) for dim in range(len(before)))
    return [(dim, new) for dim, new in found if new is not None and before[dim] > 1]


def read_order(reshape: Equation) -> Sequence[int]:
    """It transposes its operand first, as for ``order="F"``."""
    return reshape.params["dimensions"] or range(len(shape_of(reshape.invars[0])))


def paired(product: Equation) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The dimensions that a ``dot_general``'s operands share: those summed, and those kept."""
    summed, kept = product.params["dimension_numbers"]
    return list(zip(*summed)), list(zip(*kept))


def meeting(equation: Equation) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Pairs of an operand and its dimension, whose elements meet one by one."""
    if equation.primitive.name == "dot_general":
        pairs = itertools.chain(*paired(equation))
        yield from (((0, left), (1, right)) for left, right in pairs)
    elif equation.primitive.name in BY_ELEMENT:
        shapes = enumerate(map(shape_of, equation.invars))
        for (one, shape), (other, its) in itertools.combinations(shapes, 2):
            alike = (dim for dim, (n, m) in enumerate(zip(shape, its)) if n == m > 1)
            yield from (((one, dim), (other, dim)) for dim in alike)


def _dot(equation: Equation, number: int) -> Pairs:
    contracted, batch = equation.params["dimension_numbers"]
    free = [
        _without(len(shape_of(atom)), (*contracted[n], *batch[n]))
        for n, atom in enumerate(equation.invars)
    ]
    first = len(batch[0]) + (len(free[0]) if number else 0)
    return [*zip(batch[number], itertools.count()), *zip(free[number], itertools.count(first))]


def _convolution(equation: Equation, number: int) -> Pairs:
    left, right, result = equation.params["dimension_numbers"]
    if number:
        return [(right[0], result[1])]
    return [(left[0], result[0]), *zip(left[2:], result[2:])]


def _gather(equation: Equation, number: int) -> Pairs:
    numbers, shape = equation.params["dimension_numbers"], shape_of(equation.invars[number])
    result = shape_of(equation.outvars[0])
    looked_up = _without(len(result), numbers.offset_dims)
    if number:
        return enumerate(looked_up)
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = zip(_without(len(shape), gone), numbers.offset_dims)
    batches = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    return [
        *((dim, new) for dim, new in windows if shape[dim] == result[new]),
        *((dim, looked_up[index]) for dim, index in batches),
    ]


def _scatter(equation: Equation, number: int) -> Pairs:
    numbers, result = equation.params["dimension_numbers"], shape_of(equation.outvars[0])
    batches = numbers.scatter_indices_batching_dims, numbers.operand_batching_dims
    if number < 2:
        return zip(*batches) if number else _in_order(result, result)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip(numbers.update_window_dims, _without(len(result), gone))
    updates = shape_of(equation.invars[2])
    placed = _without(len(updates), numbers.update_window_dims)
    return [
        *((dim, new) for dim, new in windows if updates[dim] == result[new]),
        *((placed[index], new) for index, new in zip(*batches)),
    ]


def _triangular_solve(equation: Equation, number: int) -> Pairs:
    """Each right-hand side is solved on its own."""
    rank = len(shape_of(equation.invars[number]))
    sides = [rank - 1 if equation.params["left_side"] else rank - 2] if number else []
    return [(dim, dim) for dim in (*range(rank - 2), *sides)]


def _tridiagonal_solve(equation: Equation, number: int) -> Pairs:
    rows = len(shape_of(equation.outvars[0])) - 2
    return [(dim, dim) for dim in _without(len(shape_of(equation.invars[number])), [rows])]


def _linear_solve(equation: Equation, number: int) -> Pairs:
    """The dimensions of a right-hand side that its solver keeps apart."""
    solver, lost = jaxprs.opened(jaxprs.solver(equation)), 0
    own = solver.invars[number - len(equation.invars)]

    def visit(inner: Equation, operands: list[Marks], results: list[Marks]) -> None:
        nonlocal lost
        if results and not jaxprs.bodies(inner):
            lost |= used_up(operands, results)

    dims = range(len(shape_of(own)))
    follow_equations(solver.eqns, {own: tuple(1 << dim for dim in dims)}, visit)
    return [(dim, dim) for dim in dims if not lost >> dim & 1]


def _searchsorted(equation: Equation, number: int) -> Pairs:
    """Its result has the table's other dimensions, and then the queries' own."""
    rank, params = len(shape_of(equation.invars[number])), internals.own_params(equation)
    if not number:
        return zip(_without(rank, [params["dimension"]]), itertools.count())
    shift = len(shape_of(equation.outvars[0])) - rank
    return [(dim, dim if dim < params["batch_dims"] else dim + shift) for dim in range(rank)]


def _nonzero(equation: Equation, number: int) -> Pairs:
    rank = len(shape_of(equation.invars[number]))
    return zip(_without(rank, internals.own_params(equation)["axes"]), itertools.count())


_RULES = {
    "searchsorted": _searchsorted,
    "nonzero": _nonzero,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": _tridiagonal_solve,
}


def links(equation: Equation, number: int, result: Var) -> Pairs:
    """For one operand and one result of a primitive."""
    name, params = internals.primitive_name(equation), equation.params
    before, after = shape_of(equation.invars[number]), shape_of(result)
    if not (before and after):
        return ()
    if name in _RULES:
        return _RULES[name](equation, number)
    if name.startswith("scatter"):
        return _scatter(equation, number)
    if name == internals.SOLVE and number >= sum(params["const_lengths"]) and before == after:
        return _linear_solve(equation, number)
    if name == "transpose":
        return zip(params["permutation"], itertools.count())
    if name == "reshape":
        order = read_order(equation)
        pairs = _reshaped(tuple(before[dim] for dim in order), after)
        return [(order[dim], new) for dim, new in pairs]
    if name == "broadcast_in_dim":
        kept_dims = enumerate(params["broadcast_dimensions"])
        return [(dim, new) for dim, new in kept_dims if before[dim] == after[new]]
    if len(after) != len(before) and (key := _STACKING.get(name)):
        kept = _without(rank := max(len(before), len(after)), [params[key] % rank])
        return enumerate(kept) if len(after) > len(before) else zip(kept, itertools.count())
    if len(after) < len(before) and name.startswith(("reduce", "argm", "squeeze")):
        gone = params.get("axes", params.get("dimensions", ()))
        return zip(_without(len(before), gone), itertools.count())
    along = params[_ALONG[name]] if name in _ALONG else ()
    last = 2 if name in ON_MATRICES else len(params.get("fft_lengths", ()))
    whole = {*(along if isinstance(along, tuple) else [along]), *range(len(before))[-last:][:last]}
    return [pair for pair in _in_order(before, after) if pair[0] not in whole]


def _joined(*marks: Marks) -> Marks:
    return tuple(map(union, zip(*marks)))


def _primitive(equation: Equation, operands: Sequence[Marks]) -> Iterator[Marks]:
    for result in equation.outvars:
        marks = [0] * len(shape_of(result))
        for number, operand in enumerate(operands):
            for dim, new in links(equation, number, result) if any(operand) else ():
                marks[new] |= operand[dim]
        yield tuple(marks)


def _loop(
    body: Jaxpr, constants: list[Marks], carry: list[Marks], rest: list[Marks], visit: Visit
) -> list[Marks]:
    while True:
        results = follow(body, [*constants, *carry, *rest], visit)
        merged = list(map(_joined, carry, results))
        if merged == carry:
            return [*carry, *results[len(carry) :]]
        carry = merged


def _while(equation: Equation, operands: list[Marks], visit: Visit) -> list[Marks]:
    (test, body), first = jaxprs.bodies(equation), equation.params["cond_nconsts"]
    last = first + equation.params["body_nconsts"]
    carry = _loop(body, operands[first:last], operands[last:], [], visit)
    if not shape_of(test.outvars[0]):
        return carry
    # Under vmap, the dimensions of the predicate lead all of the carry, even a count of steps.
    (rows,) = follow(test, [*operands[:first], *carry])
    return [(*_joined(marks, rows), *marks[len(rows) :]) for marks in carry]


def _shard_map(equation: Equation, operands: list[Marks], visit: Visit) -> list[Marks]:
    """Blocks may be put together along any dimension, so a manual one is known by its size."""
    by_size = list(_primitive(equation, operands))
    if not internals.is_partly_manual(equation):
        return by_size
    (body,) = jaxprs.bodies(equation)
    inside = follow(body, operands, visit)
    return [
        tuple(
            x if new == old else x | y for x, y, new, old in zip(marks, sized, *map(shape_of, pair))
        )
        for marks, sized, *pair in zip(inside, by_size, equation.outvars, body.outvars)
    ]


def _equation(equation: Equation, operands: list[Marks], visit: Visit) -> list[Marks]:
    name, bodies = equation.primitive.name, jaxprs.bodies(equation)
    if name == "scan":
        first, count = internals.scan_arity(equation)
        sliced = [marks[1:] for marks in operands[first + count :]]
        results = _loop(bodies[0], operands[:first], operands[first:][:count], sliced, visit)
        return [*results[:count], *((0, *marks) for marks in results[count:])]
    if name == "while":
        return _while(equation, operands, visit)
    if name == "cond":
        outcomes = (follow(body, operands[1:], visit) for body in bodies)
        return [_joined(*marks) for marks in zip(*outcomes)]
    if name == "shard_map":
        return _shard_map(equation, operands, visit)
    if len(bodies) == 1 and len(bodies[0].invars) == len(operands):
        return follow(bodies[0], operands, visit)
    return list(_primitive(equation, operands))


def _read(known: dict[Var, Marks], atoms: Sequence[Var]) -> list[Marks]:
    return [jaxprs.is_variable(x) and known.get(x) or (0,) * len(shape_of(x)) for x in atoms]


def follow_equations(equations: Sequence[Equation], known: dict[Var, Marks], visit: Visit) -> None:
    """Adds their results to ``known``. It does not look inside a fully manual ``shard_map``."""
    for equation in equations:
        given = _read(known, equation.invars)
        results = _equation(equation, given, visit)
        visit(equation, given, results)
        known.update(zip(equation.outvars, results))


def follow(jaxpr: Jaxpr, operands: Sequence[Marks], visit: Visit = lambda *_: None) -> list[Marks]:
    """The marks of an open jaxpr's results."""
    known = dict(zip(jaxpr.invars, operands))
    follow_equations(jaxpr.eqns, known, visit)
    return _read(known, jaxpr.outvars)


def updated(equation: Equation) -> Sequence[int]:
    """The dimensions along which an update in place indexes its first operand."""
    if equation.primitive.name.startswith("scatter"):
        return equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    if equation.primitive.name != "dynamic_update_slice":
        return ()
    whole, part = map(shape_of, equation.invars[:2])
    return [dim for dim in range(len(whole)) if whole[dim] != part[dim]]


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def union(marks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def used_up(operands: Iterable[Marks], results: Iterable[Marks]) -> int:
    """The bits that go into a step, and are in none of its results."""
    return union(map(union, operands)) & ~union(map(union, results))
