"""A ``Lowered`` or ``Compiled`` as a record. All is read from the compiler's text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered

from shardbook.analysis import findings
from shardbook.engine.execute import compiler
from shardbook.engine.execute.backend import Local
from shardbook.engine.execute.execution import Execution, memory_of
from shardbook.engine.execute.options import Options
from shardbook.engine.interop.layouts import mesh_behind
from shardbook.engine.read import description
from shardbook.engine.trace.hazards import Hazards
from shardbook.engine.trace.program import Input, Output, Program
from shardbook.engine.trace.text_sites import TextSites
from shardbook.hlo.parse import parse_module
from shardbook.model.errors import ShardbookError
from shardbook.model.record import Record

_JUDGED = {"replicated", "full-gather", "does-not-fit", "unreadable-hlo", "incomplete-report"}
_LIMITS = (
    "This is read from the compiler's text, so it has no activations, causes or fixes, and few "
    "findings. For those, pass the function and its arguments."
)
_AFTER_COMPILING = (
    " A Compiled does not tell its work or its temporaries either, and on CPU its narrow floats "
    "travel as float32. A Lowered tells those."
)


@dataclass
class _Flattened:
    """An executable with its shardings in lists, as our own programs have them."""

    executable: Compiled
    input_shardings: tuple[list[Sharding], dict[str, Any]]
    output_shardings: list[Sharding | None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executable, name)


def _leaves(tree: Any, like: Any) -> list[Any]:
    """A sharding is None for an argument that the program never reads."""
    structure: Any = jax.tree.structure(like)
    return structure.flatten_up_to(tree)


def _inputs(executable: Compiled, text: str) -> list[Input]:
    described = executable.args_info
    pairs = zip(
        jax.tree.leaves_with_path(described), _leaves(executable.input_shardings, described)
    )
    read = [(path, info, sharding) for (path, info), sharding in pairs if sharding]
    entry = parse_module(text[text.find("\nENTRY ") :]).entry
    parameters = (
        [x for x in entry.instructions.values() if x.opcode == "parameter"] if entry else []
    )
    parameters.sort(key=lambda parameter: int(parameter.rest.partition(")")[0]))
    # Tokens and large constants come first.
    names = [x.op_name for x in parameters][-len(read) :] if len(parameters) >= len(read) else []
    return [
        Input(
            name
            or f"arg{jax.tree_util.keystr(path[1:2], simple=True)}{jax.tree_util.keystr(path[2:])}",
            jax.ShapeDtypeStruct(info.shape, info.dtype),
            sharding,
            donated=info.donated,
        )
        for (path, info, sharding), name in zip(read, names or [""] * len(read))
    ]


def _program(executable: Compiled, text: str) -> Program:
    inputs, results = _inputs(executable, text), executable.out_info
    shardings = _leaves(executable.output_shardings, results)
    paths = [path for path, _ in jax.tree.leaves_with_path(results)]
    outputs = [Output(f"out{jax.tree_util.keystr(p)}", s) for p, s in zip(paths, shardings)]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(results)]
    ends = jax.make_jaxpr(lambda _, out: out)([item.value for item in inputs], shapes).jaxpr
    title = text.partition(",")[0].removeprefix("HloModule ").removeprefix("jit_")
    jaxpr = ends.replace(
        invars=ends.invars[: len(inputs)], debug_info=ends.debug_info._replace(arg_names=None)
    )
    sites = TextSites(jaxpr, title, [item.name for item in inputs])
    for item in inputs:
        item.name = item.name.encode().decode("unicode_escape").encode("latin-1").decode()
    mesh = mesh_behind([*(item.sharding for item in inputs), *shardings])
    return Program(title, sites, inputs, outputs, mesh, {})


def describe(
    staged: Lowered | Compiled, options: Options, compiler_options: dict[str, Any]
) -> Record:
    try:
        binary = compiler.binary_of(staged, compiler_options)
    except RuntimeError as error:
        if "device_assignment cannot be" not in str(error):
            raise
        raise ShardbookError(
            "This was lowered on an AbstractMesh, so it has no devices to compile for.\n"
            "Pass the function and its arguments, which are given simulated ones."
        ) from error
    executable = binary.executable
    if not (text := executable.as_text()):
        raise ShardbookError("This Compiled has no text.\nPass the function and its arguments.")
    program = _program(executable, text)
    shardings = [x.sharding for x in program.inputs if x.sharding]
    flat: Any = _Flattened(executable, (shardings, {}), [x.sharding for x in program.outputs])
    backend = Local(program.mesh)
    execution = Execution(
        program,
        replace(options, plan=True, activations=False),
        backend,
        Hazards(program, backend.info.platform),
        remarks=[_LIMITS + (_AFTER_COMPILING if isinstance(staged, Compiled) else "")],
        binary=replace(binary, executable=flat),
        memory=memory_of(executable),
    )
    record = description.describe(execution, is_traced=False)
    ignored = options.ignore | (findings.RULES.keys() - _JUDGED)
    return findings.given_up(findings.judged(replace(record, ignored=ignored)))
