"""Shapes under ``shard_map`` that differ by the number of blocks, or by how they were cut."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from shardbook.analysis.findings.draft import with_code
from shardbook.analysis.findings.misaligned import misalignment_in_words
from shardbook.engine.diagnosis.operands import (
    blocks_in_words,
    operands_of,
    quoted,
    reads_a_block,
)
from shardbook.engine.diagnosis.scene import Fix, Scene, solve
from shardbook.engine.interop import versions
from shardbook.engine.interop.aliases import Aval
from shardbook.engine.reflect import syntax
from shardbook.engine.reflect.syntax import Edit
from shardbook.engine.trace import whole_forms
from shardbook.engine.trace.blocks import split_axes
from shardbook.engine.trace.differing import Result
from shardbook.engine.trace.misaligned import known_splits
from shardbook.model.layout import Spec, dim_with
from shardbook.model.notation import axes_as_python, spec_as_python
from shardbook.model.observations import MisalignedBlocks
from shardbook.model.source import Expression, Source
from shardbook.model.units import format_axes

Axes = tuple[str, ...]
_THEN_A_SUM = "Either way, each device then has a part of the product, so psum that."
_STACKS = "Without tiled=True, all_gather stacks the blocks, and does not join them."


def _groups(aval: Aval, *, is_checked: bool) -> dict[Axes, int]:
    """The axes that may split one of its dimensions, and into how many blocks."""
    mesh, varying = aval.sharding.mesh, versions.typed_varying(aval)
    axes = [axis for axis in mesh.manual_axes if axis in varying or not is_checked]
    each = (group for n in range(len(axes)) for group in itertools.combinations(axes, n + 1))
    sizes = {group: math.prod(mesh.shape[axis] for axis in group) for group in each}
    return {group: count for group, count in sizes.items() if count > 1}


def _may_sum(scene: Scene) -> bool:
    """Whether the code that was still to run, there or in a caller, has a ``psum``."""
    code = syntax.function_around(scene.at) or syntax.parsed(syntax.text_of(scene.at.filename))
    later = (x for x in ast.walk(code) if getattr(x, "end_lineno", 0) >= scene.at.span[0])
    is_here = any(getattr(x, "attr", getattr(x, "id", "")).startswith("psum") for x in later)
    return is_here or bool(scene.caller and _may_sum(scene.caller))


class _Operands:
    """A refused expression's arrays, and what the steps so far say of them."""

    def __init__(self, scene: Scene) -> None:
        self.types, self._body = operands_of(scene), scene.body_so_far()
        each = ((node, scene.traced(node)) for node in self.types)
        self.facts = {node: self._body.of_result(x.closed, x.arguments) for node, x in each if x}
        self.splits = {
            x: known_splits(facts, self.types[x].ndim) for x, facts in self.facts.items()
        }

    @property
    def misaligned(self) -> MisalignedBlocks | None:
        return self._body.first_in(*self.facts.values())

    def meets_a_whole(self, axes: Axes) -> bool:
        """As local attention's scores do not, but those do whose keys alone were not gathered."""
        each = (_cuts(self.types[x], spec, is_checked=True) for x, spec in self.splits.items())
        wholes = {whole for cuts in each for _, over, whole in cuts if over == axes}
        others = (node for node, spec in self.splits.items() if dim_with(spec, axes) is None)
        return any(wholes & set(self.types[node].shape) for node in others)

    def with_its_sum(self, scene: Scene, fix: Fix, axes: Axes) -> Fix:
        """If the fix leaves a product that sums over the dimension which these split."""
        if not (scene.node and syntax.is_a_product(scene.node)) or _may_sum(scene):
            return fix
        traced = scene.after(fix)
        if not traced or split_axes(self._body.of_result(traced.closed, traced.arguments)) & {
            *axes
        }:
            return fix
        opening, closing = syntax.around(scene.node, f"jax.lax.psum(…, {axes_as_python(axes)})")
        return Fix(f"{fix.sentence} {_THEN_A_SUM}", [opening, *fix.edits, closing])

    def may_be_split(self, node: ast.expr, axes: Axes) -> bool:
        """Not if it is the same along them, or differs as a partial sum does."""
        facts = self.facts[node]
        reason = self._body.reason(Result(facts, self.types[node].ndim, axes, (), spec_as_python))
        return facts.issuperset(axes) and not (reason and reason.sources)


def _cuts(aval: Aval, known: Spec, *, is_checked: bool) -> Iterator[tuple[int, Axes, int]]:
    """Its dimensions, with the axes that split each, or else may, and its size if they do."""
    sizes = aval.sharding.mesh.shape
    for dim, axes in enumerate(known):
        for minor in (axes[first:] for first in range(len(axes))):
            yield dim, minor, aval.shape[dim] * math.prod(sizes[axis] for axis in minor)
    groups = _groups(aval, is_checked=is_checked)
    groups = {axes: count for axes, count in groups.items() if dim_with(known, axes) is None}
    blocks = {axes: n for axes, n in groups.items() if [*groups.values()].count(n) == 1}
    for (dim, size), (axes, count) in itertools.product(enumerate(aval.shape), blocks.items()):
        yield dim, axes, size * count


def _stacks(scene: Scene, call: ast.Call) -> bool:
    return scene.name_of(call.func) == "all_gather" and all(x.arg != "tiled" for x in call.keywords)


def _would_fit_whole(scene: Scene, known: dict[ast.expr, Spec], axes: Axes, count: int) -> bool:
    """Another split may leave as long a block, and then a slice for it would trace too."""
    dims = ((node, dim_with(spec, axes)) for node, spec in known.items())
    forms = (
        (node, f"jax.numpy.repeat(…, {count}, {dim})") for node, dim in dims if dim is not None
    )
    return bool(scene.after(Fix("", [x for pair in forms for x in syntax.around(*pair)])))


def _splits_in_words(scene: Scene, node: ast.expr, dim: int, axes: Axes) -> str:
    return f"{format_axes(axes)} splits dimension {dim} of {scene.code(node)}"


def _gathered(node: ast.expr, dim: int, axes: Axes) -> list[Edit]:
    code = f"jax.lax.all_gather(…, {axes_as_python(axes)}, axis={dim}, tiled=True)"
    return syntax.around(node, code)


def _both_gathered(scene: Scene, seen: _Operands) -> Iterator[Fix]:
    """Two dimensions of one length, which other axes split."""
    splits = [
        (node, dim, axes, whole)
        for node, spec in seen.splits.items()
        for dim, axes, whole in _cuts(seen.types[node], spec, is_checked=True)
        if axes == spec[dim]
    ]
    for pair in itertools.combinations(splits, 2):
        nodes, _, axes, wholes = zip(*pair)
        if nodes[0] is not nodes[1] and axes[0] != axes[1] and wholes[0] == wholes[1]:
            each = (_splits_in_words(scene, *x[:3]) for x in pair)
            edits = [edit for x in pair for edit in _gathered(*x[:3])]
            yield Fix(f"{', but '.join(each)}. Split both alike, or gather both.", edits)


def _fixes(scene: Scene) -> Iterator[Fix]:
    for call in ast.walk(scene.node) if scene.node else ():
        if isinstance(call, ast.Call) and _stacks(scene, call):
            yield Fix(_STACKS, [syntax.one_more_argument(call, "tiled=True")])
    seen = _Operands(scene)
    operands, known = seen.types, seen.splits
    is_checked = any(map(versions.typed_varying, operands.values()))
    cuts = [(x, *cut) for x in known for cut in _cuts(operands[x], known[x], is_checked=is_checked)]

    if any(map(any, known.values())):  # Otherwise the steps so far could not be followed.
        cuts = [x for x in cuts if x[2][0] in known[x[0]][x[1]] or seen.may_be_split(x[0], x[2])]

    def rank(node: ast.expr, dim: int, axes: Axes, whole: int) -> tuple[bool, bool]:
        is_a_guess, count = axes[0] not in known[node][dim], whole // operands[node].shape[dim]
        return is_a_guess, is_a_guess or not _would_fit_whole(scene, known, axes, count)

    for node, dim, axes, whole in sorted(cuts, key=lambda cut: rank(*cut)):
        block, size, literal = scene.code(node), operands[node].shape[dim], axes_as_python(axes)
        is_known = axes[0] in known[node][dim]
        cause = _splits_in_words(scene, node, dim, axes)
        cause = f"{cause}, so" if is_known else f"If {cause},"
        for other, its in ((x, operands[x]) for x in known if x is not node):
            varying = {axis for group in _groups(its, is_checked=is_checked) for axis in group}
            differs = (seen.facts[other] if is_known else varying) & set(axes)
            if whole in its.shape and differs:
                yield Fix(f"{cause} gather it.", _gathered(node, dim, axes))
                continue
            for at in (at for at, length in enumerate(its.shape) if length == whole):
                start = f"jax.lax.axis_index({literal}) * {size}"
                code = f"jax.lax.dynamic_slice_in_dim(…, {start}, {size}, axis={at})"
                fix = Fix(
                    f"{cause} give {scene.code(other)} a spec that splits dimension {at} over "
                    f"{format_axes(axes)}, or take this device's part of it.",
                    syntax.around(other, code),
                )
                yield seen.with_its_sum(scene, fix, axes) if is_known else fix
        own = f"{block}.shape[{dim}]" if scene.stored(node) is not None else str(size)
        for given, value in scene.parts_stored():
            if isinstance(value, int) and value == whole:
                sentence = f"{whole} is the whole array's size. Use the block's."
                yield Fix(sentence, [Edit(syntax.span_of(given), own)])
    if scene.node and syntax.is_a_product(scene.node):  # For a bias, another spec costs less.
        yield from _both_gathered(scene, seen)


def _stacked_earlier(scene: Scene) -> str | None:
    """An operand is a variable from an ``all_gather`` that would fit if it were tiled."""
    for node in (node for node in operands_of(scene) if isinstance(node, ast.Name)):
        call = syntax.value_of(node.id, scene.at)
        if not (isinstance(call, ast.Call) and _stacks(scene, call)):
            continue
        joined = syntax.around(node, "jax.numpy.concatenate(…)")
        if all(x.arg != "axis" for x in call.keywords) and scene.after(Fix("", joined)):
            edits = [syntax.one_more_argument(call, "tiled=True")]
            at = Expression(scene.at.filename, syntax.span_of(call))
            where = Source(call.lineno, file=scene.source.file).where
            return with_code(f"{_STACKS} Write {where} so:", syntax.statement_with(at, edits))
    return None


def _misaligned_earlier(scene: Scene) -> str | None:
    first = (seen := _Operands(scene)).misaligned
    if not first or (first.cause == "pairs" and not seen.meets_a_whole(first.axes)):
        return None
    draft = misalignment_in_words(first)
    return f"{draft.message}\n{draft.fix}"


def _split_unlike(scene: Scene) -> str | None:
    """If they would fit as whole arrays."""
    seen, edits = _Operands(scene), list[Edit]()
    split = {node: spec for node, spec in seen.splits.items() if any(spec)}
    words = [
        f"{scene.code(node)} is split as {spec_as_python(spec)}" for node, spec in split.items()
    ]
    for node, spec in split.items():
        sizes = seen.types[node].sharding.mesh.shape
        counts = [math.prod(sizes[x] for x in axes) for axes in spec]
        edits += syntax.around(node, f"jax.numpy.tile(…, {counts})")
    if not (edits and scene.after(Fix("", edits))):
        return None
    words += (f"{scene.code(x)} is whole" for x in seen.splits if x not in split)
    advice = "Dimensions that meet here need the same axes, from their specs or their collectives."
    return f"{', and '.join(dict.fromkeys(words))}.\n{advice}" if len(words) > 1 else None


def unlike_shapes(text: str, scenes: Sequence[Scene]) -> str | None:
    """None unless they differ by the number of blocks."""
    own = list(filter(reads_a_block, scenes[:1]))
    earlier = (cause(scene) for scene in own for cause in (_stacked_earlier, _misaligned_earlier))
    answer = next(filter(None, earlier), None)
    solved = None if answer else solve(filter(reads_a_block, scenes), _fixes)
    if not solved:
        answer = answer or next(map(_split_unlike, own), None)
        return answer and f"{blocks_in_words(own[0])}\n{quoted(text)}\n{answer}"
    answer = f"{blocks_in_words(solved.scene)}\n{quoted(text)}\n{solved.text}"
    is_open = "dynamic_slice_in_dim" in solved.text and _THEN_A_SUM not in solved.text
    if is_open and re.search("contracting|label", text):
        answer += "\nIf the product sums over that dimension, each device has a part: psum them."
    return answer


def _the_other_way(scene: Scene) -> Iterator[Fix]:
    if not (isinstance(call := scene.node, ast.Call) and scene.called == "all_to_all"):
        return
    axis, cut = (
        scene.stored(syntax.argument(call, *x)) for x in [(1, "axis_name"), (2, "split_axis")]
    )
    known = _Operands(scene).splits.get(call.args[0], ()) if call.args else ()
    if isinstance(cut, int) and known and axis in known[cut]:
        sentence = f"{axis} already splits that one, so swap split_axis and concat_axis."
        yield Fix(sentence, whole_forms.swapped(call))


def too_few_to_share(text: str, scenes: Sequence[Scene]) -> str | None:
    numbers = re.search(r"(?:split_axis \(|dimension size )(\d+)\D.*?(\d+)\)?$", text)
    if not (numbers and scenes and operands_of(scenes[0])):
        return None
    size, count = map(int, numbers.groups())
    solved = solve(scenes[:1], _the_other_way)
    advice = f"Cut another dimension, or pad this one to {-(-size // count) * count}."
    return (
        f"{blocks_in_words(scenes[0])}\nThis collective cuts the block again, and a dimension "
        f"of {size} does not divide over {count} devices.\n{solved.text if solved else advice}"
    )
