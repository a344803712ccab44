"""Outputs whose values are wrong, and parts of the report that are missing."""

from __future__ import annotations

from collections.abc import Iterator

from shardbook.analysis.findings.draft import Draft, grouped, with_code
from shardbook.analysis.findings.local_steps import behind_a_mismatch
from shardbook.analysis.folding import leaves_in_words
from shardbook.model.notation import axes_as_python, variable_of
from shardbook.model.observations import (
    Difference,
    DifferingCopies,
    FickleDraw,
    Omission,
    Reason,
    UnequalInput,
    UnprovenCopies,
    UnsummedProduct,
)
from shardbook.model.record import CODE_INDENT, Record
from shardbook.model.units import format_axes, some_of

_THREEFRY = with_code(
    "Use the default generator:", "key = jax.random.key(seed, impl='threefry2x32')"
)
_FICKLE = {
    "vmap": (
        "Under vmap, the rbg generators draw everything from the first key, and each device has "
        "another first key.",
        _THREEFRY,
    ),
    "unsafe": (
        "With xla_tpu_spmd_rng_bit_generator_unsafe, each device draws its own block of an rbg "
        "generator's numbers.",
        _THREEFRY,
    ),
    "unpartitionable": (
        "jax_threefry_partitionable is off, so JAX does not promise the same numbers on another "
        "mesh, and every device may draw them all.",
        with_code("Turn it on:", "jax.config.update('jax_threefry_partitionable', True)"),
    ),
}


def _of_copies(record: Record, axes: tuple[str, ...], is_alone: bool) -> tuple[str, str]:
    """The product whose sum is missing, if any, and the fix."""
    # Among several such results, it is not known which one has the product.
    parts = [x for x in record.observed(UnsummedProduct) if is_alone and x.axis in axes]
    if not parts:
        return "", (
            f"Split it over {format_axes(axes)} in its spec to keep them all, or combine them with "
            "jax.lax.psum, pmean, pmin or pmax."
        )
    axes = tuple(axis for axis in axes if any(x.axis == axis for x in parts))
    places = some_of(x.source.where for x in sorted(parts, key=lambda x: x.source.line or 0))
    return (
        f" A product on {places} sums over a dimension that {format_axes(axes)} splits, "
        "and no collective adds up the devices' parts.",
        with_code("Sum that product alone:", f"jax.lax.psum(…, {axes_as_python(axes)})"),
    )


def _reason_for(name: str, axes: tuple[str, ...], record: Record) -> Reason | None:
    own = (x for x in record.observed(UnprovenCopies) if (x.name, x.axes) == (name, axes))
    return next((x.reason for x in own), None)


def differing_replicas(record: Record) -> Iterator[Draft]:
    def remedy(leaves: list[DifferingCopies]) -> object:
        name, axes = leaves[0].name, leaves[0].axes
        reason = _reason_for(name, axes, record)
        return axes, reason.fix if reason and CODE_INDENT in reason.fix else name

    each = grouped(record.observed(DifferingCopies), lambda x: (variable_of(x.name), x.axes))
    groups = [[x for leaves in alike for x in leaves] for alike in grouped(each, remedy)]
    for seen, *rest in groups:
        along, (first, second) = format_axes(seen.axes), seen.devices
        cause = "Reading it gives only one of them."
        if rest:
            cause += f" The copies of {leaves_in_words([x.name for x in rest])} differ too."
        product, fix = _of_copies(record, seen.axes, len(groups) == 1)
        if reason := _reason_for(seen.name, seen.axes, record):
            product, fix = f" {reason.cause}", reason.fix
        yield Draft(
            seen.name,
            seen.source.line,
            f"{seen.name} is called replicated along {along}, but devices {first} and {second} "
            "hold different values.",
            cause + product,
            fix,
            sum(each.nbytes or 0 for each in (seen, *rest)),
        )


def unequal_inputs(record: Record) -> Iterator[Draft]:
    """If the program itself makes copies differ, an earlier call may have made these."""
    if not (group := record.observed(UnequalInput)) or record.observed(DifferingCopies):
        return
    (seen, *rest), (first, second) = group, group[0].devices
    more = f" The copies of {leaves_in_words([x.name for x in rest])} differ too." if rest else ""
    yield Draft(
        seen.name,
        None,
        f"{seen.name} arrives as replicated, but devices {first} and {second} hold different "
        "values.",
        f"JAX takes copies to be equal, so each device computes with its own.{more}",
        "Mend what made it: a shard_map with check_vma=False that lacks a collective, or "
        "make_array_from_callback or make_array_from_single_device_arrays with other data for each "
        "device. If the values are meant to differ, stack them along a dimension that is split.",
        in_doubt=True,
    )


def unproven_replicas(record: Record) -> Iterator[Draft]:
    """A plan has no values to compare."""
    groups = grouped(() if record.ran else record.observed(UnprovenCopies), lambda x: x.axes)
    lines = {value.name: value.line for value in record.with_role("output")}
    for group in groups:
        name, axes = group[0].name, group[0].axes
        product, fix = _of_copies(record, axes, len(groups) == 1)
        is_a_note = not product
        if reason := group[0].reason:
            product, fix = f" {reason.cause}", reason.fix
        yield Draft(
            name,
            lines.get(name),
            f"Devices along {format_axes(axes)} may hold different values of "
            f"{leaves_in_words([x.name for x in group])}.",
            "A shard_map's out_specs call a result replicated, though it is made from values that "
            f"differ and no collective joins them. Reading it gives only one of them.{product}",
            fix,
            deliberate=is_a_note,
            in_doubt=True,
        )


def unsummed_products(record: Record) -> Iterator[Draft]:
    """No output need show them, as when all are gradients that are split over that axis."""
    told = record.observed(DifferingCopies) if record.ran else record.observed(UnprovenCopies)
    shown = {axis for seen in told for axis in seen.axes}
    used = [x for x in record.observed(UnsummedProduct) if x.user and x.axis not in shown]
    used.sort(key=lambda x: (x.source.line or 0, x.axis))
    for first, *_ in grouped(used, lambda x: x.axis):
        product, fix = _of_copies(record, (first.axis,), True)
        yield Draft(
            "",
            first.source.line,
            f"Devices along {first.axis} hold different parts of a product, and "
            f"{(first.user or first.source).where} takes each for the whole.",
            f"A shard_map's out_specs call that result replicated.{product}",
            fix,
            in_doubt=True,
        )


def mismatches(record: Record) -> Iterator[Draft]:
    for seen in record.observed(Difference):
        if seen.with_whole_blocks:
            step = behind_a_mismatch(record)
            advice = "If a reduction should span the blocks, add its jax.lax.psum or pmean."
            yield Draft(
                seen.name,
                seen.source.line,
                f"{seen.name} depends on how its shard_map's arrays are split, in {seen.count:,} "
                f"of {seen.size:,} elements.",
                f"At {list(seen.index)} it is {seen.got}, and would be {seen.expected} on one "
                f"device. {step.headline + ' ' if step else ''}That is right if each block is "
                "meant to be treated alone.",
                step.fix if step else advice,
                in_doubt=True,
            )
            continue
        yield Draft(
            seen.name,
            seen.source.line,
            f"{seen.name} differs from the same cell on one device in {seen.count:,} of "
            f"{seen.size:,} elements.",
            f"At {list(seen.index)} it is {seen.got}, not {seen.expected}.",
            "Look for code that depends on the mesh, or for jax_threefry_partitionable turned off. "
            "If there is neither, the compiler is at fault, as it can be for an index out of "
            "range: keep that in range, or split another dimension.",
        )
    for draw in record.observed(FickleDraw):
        yield Draft(
            draw.name,
            draw.source.line,
            f"The random numbers on {draw.source.where} depend on how the array is split.",
            *_FICKLE[draw.cause],
            deliberate=draw.cause == "unpartitionable",
            in_doubt=True,
        )


def omissions(record: Record) -> Iterator[Draft]:
    for seen in record.observed(Omission):
        yield Draft(
            "", None, str(seen), fix="None is needed for the results, which are not affected."
        )
