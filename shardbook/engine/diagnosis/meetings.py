"""The dimensions that meet in a refused expression, and so must be split alike."""

from __future__ import annotations

import jax

from shardbook.engine.diagnosis.auto_axes_calls import under_auto_axes
from shardbook.engine.diagnosis.scene import Answer, Meeting, Scene, Side, Solved
from shardbook.engine.interop import dimensions
from shardbook.engine.interop.aliases import Array, Equation
from shardbook.engine.interop.dimensions import Marks
from shardbook.engine.interop.layouts import typed_spec
from shardbook.engine.reflect import syntax
from shardbook.model.layout import Spec


def _name_of(array: Array, scene: Scene) -> str:
    return next((scene.code(part) for part, x in scene.parts_stored() if x is array), "")


def _sides(array: Array, name: str) -> list[Side]:
    spec = typed_spec(jax.typeof(array))
    return [Side(axes, array, dim - len(spec), name) for dim, axes in enumerate(spec)]


def _in_the_operation(scene: Scene) -> list[Meeting]:
    """Its steps are followed as they are on Auto axes, and so into a library too."""
    if not (scene.node and (traced := scene.traced(under_auto_axes(scene, "jax.P()")))):
        return []
    sides, marks, masks = list[Side](), list[Marks](), list[int]()
    for array in traced.arguments:
        marks.append(tuple(1 << len(sides) + dim for dim in range(array.ndim)))
        sides += _sides(array, _name_of(array, scene))

    def visit(equation: Equation, operands: list[Marks], results: list[Marks]) -> None:
        pairs = dimensions.meeting(equation)
        met = [operands[one][dim] | operands[other][its] for (one, dim), (other, its) in pairs]
        for mask in filter(None, [*met, *(mask for result in results for mask in result)]):
            joined = dimensions.union([mask, *(x for x in masks if x & mask)])
            masks[:] = [*(x for x in masks if not x & mask), joined]

    dimensions.follow(traced.closed.jaxpr, marks, visit)
    return [[sides[number] for number in dimensions.bits(mask)] for mask in masks]


def _answer(text: str, cause: str, remedy: str, scene: Scene, met: list[Meeting]) -> Answer:
    answer = Answer(text)
    answer.cause, answer.remedy, answer.meetings = cause, remedy, met
    answer.place, answer.frame = scene.at, scene.frame
    return answer


def of_operands(cause: str, remedy: str, scene: Scene, guess: str = "") -> Answer:
    """``guess`` is a line, which gives way to a cause that is proved."""
    return _answer(f"{cause}\n{guess}{remedy}", cause, remedy, scene, _in_the_operation(scene))


def with_a_spec(cause: str, remedy: str, solved: Solved, spec: Spec) -> Answer:
    """For the arrays that its fix reshards to that spec."""
    scene, starts = solved.scene, {edit.span[:2] for edit in solved.fix.edits}
    parts = (x for x in scene.parts_stored() if syntax.span_of(x[0])[:2] in starts)
    arrays = [(scene.code(part), x) for part, x in parts if isinstance(x, jax.core.Tracer)]
    pairs = (pair for name, array in arrays for pair in zip(_sides(array, name), spec))
    met: list[Meeting] = [[side, Side(axes)] for side, axes in pairs]
    return _answer(f"{cause}\n{remedy}", cause, remedy, scene, met)
