"""Tells which of JAX's errors one is, and raises ours from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from jax.sharding import PartitionSpec, Sharding

from shardbook.engine.diagnosis import (
    axis_names,
    block_shapes,
    block_specs,
    blocks,
    control_flow,
    device_index,
    devices,
    explicit,
    layer_blocks,
    manual_placings,
    miscalls,
    misfits,
    structures,
    unlike_leaves,
    unmapped,
    unproved,
    unreduced,
    varying,
)
from shardbook.engine.diagnosis.scene import Answer, Scene, scenes_of, traced_source
from shardbook.engine.interop import internals
from shardbook.engine.interop.aliases import Aval
from shardbook.model.caller import Caller
from shardbook.model.changes import Change
from shardbook.model.errors import ShardbookError
from shardbook.model.source import Source

_ANSWERED = "_shardbook_answer"
_ON_MANUAL_AXES = re.compile(
    r"only refer to Auto axes.*Manual|contains a manual axes"
    r"|` field of .*should be of type `Manual`"
    r"|cannot contain axis names .* of type: AxisType.Manual"
)
_UNLIKE_SHAPES = (
    "(?i)incompatible shapes|same shape|cannot (reshape|concatenate)|size of label"
    "|inconsistent sizes"
)
_WHERE_A_TRACER_IS = r"(sharding|shards)' attribute is not available on traced|devices\(\) method"
_WANTS_A_SIZE = (
    r"Shapes must be 1D|boolean indices must be concrete|must (be|have) static\b"
    r"|jax.numpy.split argument|jnp.arange argument"
)
_NOT_FOR_A_TRACER = (
    "not a valid JAX type|as an abstract array|must (be|have) static|concrete value|traced array"
)


@dataclass(frozen=True)
class Setting:
    axes: Sequence[str] = ()
    kind: str | None = None
    """The magic's name, or None outside a cell."""
    cell_file: str | None = None
    shardings: Mapping[str, Sharding] = field(default_factory=dict)
    """Those of the arguments that are committed."""
    arguments: Mapping[str, Aval] = field(default_factory=dict)
    """The leaves that a function is traced with."""
    caller: Caller = field(default_factory=Caller)
    call: Callable[[], Scene] | None = None
    """Of that function. All the arrays that its helpers close over enter there."""
    solver: Source | None = None
    """The only one under a ``shard_map``. An error from lowering it has no frame of the user's."""
    nested: Source | None = None
    """A ``shard_map`` inside another, which has a backward pass."""
    may_run_again: bool = True
    """Not so for a cell's body that could have a side effect."""


_ANSWERS: dict[str, Callable[[str, Sequence[Scene]], str | None]] = {
    "Mesh for all inputs should be equal|context mesh .* should match": devices.unlike_meshes,
    "(?i)reduced axes can only refer to": lambda text, _: unreduced.on_auto_axes(text),
    "contracting dims .* unreduced": unreduced.unlike_contraction,
    "A single .* has duplicate entries": misfits.axis_twice,
    "is not found in mesh": lambda text, _: axis_names.unknown_in_a_spec(text),
    "spmd_axis_name .*cannot appear in": lambda text, _: axis_names.mapped_twice(text),
    "Unmapped values passed to vmap": unmapped.split_like_the_rows,
    "(?i)for argument to vjp function": control_flow.unlike_cotangent,
    "Custom VJP bwd rule": lambda text, _: varying.unsummed_cotangent(text),
    "on `jax.ShapeDtypeStruct` must not be `None`": lambda _, at: varying.untyped_kernel(at),
    "size of the mapped axis|must match shard count": lambda _, at: varying.untiled(at),
    "pvary is a invariant->variant|pcast from=varying, to='varying'": lambda _, at: (
        varying.varying_already(at)
    ),
    "can only accept axis_name which": varying.mixed_axes,
    "varying manual axes to match the Ref's": lambda text, _: varying.written_into_a_ref(text),
    "varying manual axes|variant->invariant|device-varying +type": lambda _, at: (
        varying.unlike_tangents(at)
    ),
    "Custom JVP rule must produce": lambda text, _: varying.unlike_rule_tangent(text),
    "in_shardings is the wrong length": lambda text, _: structures.too_many_or_few(text),
    "`set_mesh` can only be used outside": lambda *_: miscalls.MESH_SET_IN_A_TRACE,
    "cannot select an axis to squeeze": miscalls.pmap_of_another_length,
    "Incompatible types for broadcasting": explicit.broadcast_without_its_split,
    "Closing over inputs to shard_map": explicit.closed_over,
    "not evenly divide": manual_placings.split_again,
    "full shape: |not evenly divide .* Got shape: ": misfits.indivisible,
    "only valid for values of rank|must be equal to aval's ndim": misfits.too_many_entries,
    "axis names that are of type Auto": misfits.typed_spec_on_auto_axes,
    "requires a non-empty mesh in context|not under a mesh context": misfits.bare_spec,
    _WHERE_A_TRACER_IS: lambda _, at: misfits.sharding_of_a_tracer(at),
    "constraint arguments got sharding None": lambda _, at: misfits.none_in_a_constraint(at),
    "memory_space of all inputs": lambda _, at: misfits.unlike_memories(at),
    "^shard_map applied .* not evenly divisible": block_specs.indivisible,
    "^shard_map applied .* too long": block_specs.too_long,
    "pytree structure error: ": lambda text, _: structures.unlike_structure(text),
    "must be a pytree of `jax.sharding.PartitionSpec`": lambda text, _: block_specs.not_a_spec(
        text
    ),
    "Unhandled OpSharding type": lambda _, at: manual_placings.bare_on_an_old_jax(at),
    "Got key type": varying.shared_key,
    "(?i)initializer.*expected to generate shape": blocks.block_of_a_parameter,
    "Cannot mutate .* different trace level": lambda _, at: blocks.changed_from_outside(at),
    "invalid PRNG key data": blocks.half_a_key,
    "accepts a single key": lambda _, at: blocks.one_key_each(at),
    "divisible by (the size of the named axis|shard_count)": block_shapes.too_few_to_share,
    "all mesh axes are already manual": lambda *_: devices.NESTED_ON_ALL_AXES,
    "cannot contain `Manual` mixed": lambda _, at: devices.nested_on_an_old_jax(at),
    "expected to be PartitionSpec instances": lambda _, at: miscalls.tuple_for_a_spec(at),
    "(not |un)hashable|object is not iterable": miscalls.traced_or_flat_perm,
    "ordered effects are not supported.*Debug": lambda *_: miscalls.ORDERED_ON_SEVERAL_DEVICES,
    "required keyword argument: 'out_sharding'": lambda _, at: miscalls.needless_auto_axes(at),
    "Differentiation rule for 'pm(ax|in)'": blocks.gradient_of_an_extreme,
    "traced array|must (be|have) static": device_index.wanted_as_a_number,
    _NOT_FOR_A_TRACER: block_specs.static_argument,
    _WANTS_A_SIZE: device_index.sized_by_values,
    "(?i)incompatible shapes": unlike_leaves.under_other_specs,
    _UNLIKE_SHAPES: block_shapes.unlike_shapes,
    f"{_UNLIKE_SHAPES}|ndim|rank|-dimensional|number of indices": blocks.as_under_pmap,
    f"{_UNLIKE_SHAPES}|feature dimension": layer_blocks.in_a_layer,
}
"""By the words in JAX's message. One that finds it is not its case gives None."""


def _of_types(error: Exception, scenes: Sequence[Scene], setting: Setting) -> str | None:
    text = str(error)
    answer = unproved.unproved_out_specs(error, setting.cell_file)
    if answer := answer or block_specs.too_long_for_a_result(error):
        return answer
    if "Received incompatible devices" in text:
        return devices.incompatible(text, setting.shardings, setting.caller)
    if setting.nested and "'sdy.manual_computation' op" in text:
        return f"On {setting.nested.where}: {setting.nested.text}\n{devices.NESTED_UNDER_GRAD}"
    if "in_specs passed to shard_map" in text:
        return explicit.unlike_in_specs(text, scenes, setting.arguments)
    around = [*scenes, setting.call()] if setting.call else scenes
    if "is not found in mesh: ()" in text:
        return explicit.without_its_mesh(text, scenes) or control_flow.loop_under_vmap(text, around)
    if "must have equal" in text and (answer := control_flow.unequal_types(text, around)):
        return answer
    answers = (answer(text, scenes) for words, answer in _ANSWERS.items() if re.search(words, text))
    if answer := next(filter(None, answers), None):
        return answer
    if "must refer to an axis marked as manual" in text:
        return block_specs.not_manual(text, setting.axes)
    is_of_a_type = internals.is_sharding_type_error(error) or re.search(r"\bout_sharding\b", text)
    if (is_of_a_type or "reduced" in text) and (answer := unreduced.refused_operand(text, scenes)):
        return answer
    if is_of_a_type:
        return explicit.refused_operation(text, around)
    return explicit.refused_splits(text, around)


def _explanation(error: Exception, scenes: Sequence[Scene], setting: Setting) -> str | None:
    text, line = str(error), scenes[0].source.text if scenes else ""
    if line.startswith(("raise ", "assert ")):
        return None
    miscalled = miscalls.answer(error, scenes, setting.axes, setting.kind)
    if miscalled or "unexpected keyword argument" in text:
        return miscalled
    if outer := manual_placings.on_the_outer_mesh(scenes):
        return outer
    places = re.search("constraint|device_put|passed to", line + text)
    if _ON_MANUAL_AXES.search(text) and (places or not scenes):
        return manual_placings.answer(scenes)
    if re.search(r"only refer to Auto axes|`with_sharding_constraint` acts as an assert", text):
        return explicit.refused_constraint(scenes)
    if unbound := axis_names.unbound_axis(error, scenes, setting.axes, setting.kind):
        return unbound
    match error:  # All that older versions say of a reshard's spec that is too long.
        case AssertionError(args=[(int(rank), PartitionSpec() as spec)]) if len(spec) > rank:
            return misfits.longer_than(rank, spec, text, scenes)
    # Python's own errors quote the user's names, which may be any of the words sought.
    is_pythons = isinstance(
        error, NameError | AttributeError | LookupError | ImportError | AssertionError
    )
    if is_pythons and not re.search(f"on traced array|{_WANTS_A_SIZE}", text):
        is_a_check = isinstance(error, AssertionError)
        return explicit.refused_splits(repr(error), scenes) if is_a_check else None
    return _of_types(error, scenes, setting)


def _unwrapped(error: Exception) -> Exception:
    """Each Keras layer raises the error again, with its own paragraphs around JAX's."""
    inner, quotation = error.__context__, str(error).partition("\n\n")[2]
    return _unwrapped(inner) if type(inner) is type(error) and str(inner) in quotation else error


def _also(kind: type[Exception]) -> type[ShardbookError]:
    """Whoever catches JAX's error by its type goes on catching it."""
    if issubclass(ShardbookError, kind):
        return ShardbookError
    members = {
        "__module__": ShardbookError.__module__,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (ShardbookError, error.args),
    }
    return type(ShardbookError.__name__, (ShardbookError, kind), members)


@contextmanager
def explained(setting: Setting) -> Iterator[None]:
    try:
        yield
    except ShardbookError:
        raise
    except Exception as error:
        scenes, explanation = scenes_of(error, setting.cell_file), None
        with suppress(Exception):  # JAX's own words are better than a second error.
            explanation = _explanation(_unwrapped(error), scenes, setting)
        if explanation is None:
            raise
        in_the_cell = [scene for scene in scenes if scene.at.filename == setting.cell_file]
        own = in_the_cell or [scene for scene in scenes if not scene.is_installed]
        sources = [scene.source for scene in (*own[:1], *scenes[:1])]
        solver = setting.solver if varying.IN_A_LIBRARY in explanation else None
        late = traced_source(error, setting.cell_file) or solver
        shown = dict.fromkeys(filter(None, [*sources, late]))
        places = "".join(f"On {source.where}: {source.text}\n" for source in shown)
        ours = _also(type(error))(places + explanation)
        if isinstance(explanation, Answer):
            vars(error)[_ANSWERED] = explanation, setting  # Ours must stay fit to be pickled.
        raise ours from error


def answer_to(error: Exception) -> tuple[Answer, Setting]:
    """Empty unless it has more than its words."""
    return getattr(error.__cause__, _ANSWERED, (Answer(), Setting()))


def change_for(error: Exception) -> Change | None:
    """The fix that its answer gives, if a trial can make that."""
    return answer_to(error)[0].change
