"""Random numbers that change with the way an array is split."""

from __future__ import annotations

import os
from collections.abc import Iterator

import jax

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Equation
from shardbook.engine.trace.program import Program
from shardbook.model.observations import FickleDraw

_UNSAFE_FLAG = "xla_tpu_spmd_rng_bit_generator_unsafe"


def _draws(equation: Equation) -> list[Equation]:
    inner = jaxprs.walk(equation.params["jaxpr"]) if internals.is_jax_function(equation) else ()
    return [e for e in (equation, *inner) if e.primitive.name == internals.RANDOM_BITS]


def is_vmapped_rbg(equation: Equation) -> bool:
    """Under ``vmap``, these generators draw everything from the first key."""
    keys = equation.invars[0].aval
    return "rbg" in str(keys.dtype) and keys.size > 1


def draws_under_jit(program: Program) -> Iterator[FickleDraw]:
    if not program.mesh or program.mesh.size == 1:
        return
    flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {program.compiler_options}"
    is_unsafe = _UNSAFE_FLAG in flags and f"{_UNSAFE_FLAG}=false" not in flags.lower()
    if not is_unsafe and jax.threefry_partitionable.value:
        return
    for site in program.sites.all:
        for equation in () if site.is_manual else _draws(site.equation):
            is_rbg = "rbg" in str(equation.invars[0].aval.dtype)
            if is_unsafe if is_rbg else not jax.threefry_partitionable.value:
                yield FickleDraw("", site.source, cause="unsafe" if is_rbg else "unpartitionable")
                return
