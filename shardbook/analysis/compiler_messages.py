"""What the compiler said, in plain words."""

from __future__ import annotations

import math
import re

from shardbook.model.hardware import Target
from shardbook.model.record import Finding
from shardbook.model.source import Source
from shardbook.model.units import format_bytes


def rematerialization(warning: str, name: str, source: Source) -> Finding:
    array = re.search(r"= [a-z]+(\d+)\w*\[([\d,]*)\]", warning)
    size = math.prod(map(int, re.findall(r"\d+", array[2]))) * int(array[1]) // 8 if array else None
    return Finding(
        "rematerialization",
        name,
        source.line,
        f"XLA warns of an involuntary full rematerialization of {name or 'an array'} on "
        f"{source.where}: it found no direct way between two shardings, so it copies the whole "
        "array to every device and splits it again.",
        "Change the layout in steps that each move one axis, with a with_sharding_constraint "
        "after each, or give the array the later sharding from the start.",
        size,
    )


def refusal(error: str, target: Target, source: Source) -> Finding:
    if "RESOURCE_EXHAUSTED" in error and re.search(r"(?i)hbm", error):
        used = re.search(r"(?:Used|temporaries \(|size=) ?([\d.]+)([KMGT]?)", error)
        needed = round(float(used[1]) * 1024 ** " KMGT".index(used[2] or " ")) if used else None
        return does_not_fit(needed, target)
    said = " ".join(re.sub(r"\S*sb~\d+\S*", "", error.split("\n")[0]).split())[:300]
    fix = "Try another topology, or replace the operation that it names."
    if "ragged" in error.lower():
        fix = "Run the ragged all-to-all on a smaller slice, or pad the slices and use all_to_all."
    message = f"The TPU compiler refuses this program for {target}. It says: {said}"
    return Finding("compiler-refused", "", source.line, message, fix, severity="error")


def does_not_fit(needed: int | None, target: Target) -> Finding:
    amount = f"at least {format_bytes(needed)}" if needed else "more memory"
    return Finding(
        "does-not-fit",
        "",
        None,
        f"The program does not fit: it needs {amount} on each chip, and a "
        f"{target.hardware.name} has {format_bytes(target.hardware.memory_bytes)}.",
        "Split the largest arrays over more axes, donate the state, use jax.checkpoint, or take "
        "more chips.",
        needed,
        "error",
    )


def unreadable(problem: str) -> Finding:
    return Finding(
        "unreadable-hlo",
        "",
        None,
        f"The compiled program's text could not be read ({problem}), so its collectives are "
        "unknown. The results are not affected.",
        "Read it with jax.jit(f).lower(*args).compile().as_text().",
    )
