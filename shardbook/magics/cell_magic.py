"""From a cell magic's line and body to a run."""

from __future__ import annotations

import re
from typing import Any

from shardbook.analysis.findings import checked_codes
from shardbook.api import cells
from shardbook.engine.cell.body import Body, compile_body
from shardbook.engine.cell.source import UNSPECIFIED, Cell
from shardbook.engine.execute.options import Options
from shardbook.magics import signature, words
from shardbook.magics.options import OPTIONS
from shardbook.model.chips import parse_target
from shardbook.model.errors import ShardbookError
from shardbook.views.widgets import output


def _unquoted(word: str) -> str:
    return word[1:-1] if words.is_quoted(word) else word


def _as_typed(shell: Any, source: str) -> list[str]:
    """IPython 9 empties every blank line before a magic sees it, those of a string too."""
    history = shell.history_manager.input_hist_raw if shell.history_manager else [""]
    lines, raw = (re.split(r"\r\n?|\n", text.rstrip()) for text in (source, history[-1]))
    raw = raw[-len(lines) :]
    return raw if [line if line.strip() else "" for line in raw] == lines else lines


def _dedented(lines: list[str]) -> list[str]:
    """``textwrap.dedent`` would empty them too."""
    first = next((line for line in lines if line.split("#")[0].strip()), "")
    indent = first.removesuffix(first.lstrip())
    return [line.removeprefix(indent) for line in lines]


def _compiled(shell: Any, lines: tuple[str, ...], filename: str) -> Body:
    try:
        body = compile_body(lines, filename, shell.compile.flags)
    except SyntaxError as error:
        text = lines[min(error.lineno or 1, len(lines)) - 1].strip()
        if re.match(r"([^'\"#%!]*=\s*)?[%!]|\?|[\w.]+\?+$", text):
            raise ShardbookError(
                f"On line {error.lineno}: {text}\nThe body is traced as a JAX function, so it "
                "cannot hold magics or shell commands.\nMove this to a cell of its own. To time "
                "the cell, add --name f, and run %timeit f(…).block_until_ready()."
            ) from None
        raise
    shell.compile.flags |= body.flags
    return body


def run(shell: Any, kind: str, line: str, source: str) -> Any:
    magic, namespace = f"%%{kind}", shell.user_ns
    entries, given = words.take_options(words.split(line), OPTIONS[magic], magic)
    inputs, outputs = signature.parse_signature(entries, namespace, UNSPECIFIED)
    options = Options(
        plan="--plan" in given,
        target=parse_target(_unquoted(given["--target"][0])) if "--target" in given else None,
        previews="--quiet" not in given,
        allow_divergent="--allow-divergent" in given,
        ignore=checked_codes(" ".join(map(_unquoted, given.get("--ignore", ())))),
        trials="--no-trials" not in given,
        progress=output.progress,
        how_to_plan="Add --plan",
        how_to_insist="add --allow-divergent",
    )
    if "--check" in given and not options.runs:
        raise ShardbookError(
            "--check must run the cell, and --plan and --target do not.\nDrop one of them."
        )
    if "--search" in given and not options.target:
        raise ShardbookError("--search needs the hardware to search for.\nAdd --target v5e:4x4.")
    name = (
        signature.variable_name(_unquoted(given["--name"][0]), "The value of --name")
        if "--name" in given
        else None
    )
    manual = tuple(
        axis for word in given.get("--manual", ()) for axis in signature.axis_names(word)
    )

    lines = (f"{magic} {line.strip()}".rstrip(), *_dedented(_as_typed(shell, source)))
    # With the magic as line 1, tracebacks and inspect.getsource agree with the editor.
    filename = shell.compile.cache("# " + "\n".join(lines) + "\n", _cell_number(shell))
    keys = [("input", name) for name in inputs] + [("output", name) for name in outputs or ()]
    typed = dict(zip(keys, (entry for entry in entries if entry != words.ARROW)))
    typed |= {("option", option): " ".join([option, *values]) for option, values in given.items()}
    cell = Cell(
        kind,
        _compiled(shell, lines, filename),
        inputs,
        outputs,
        manual or None,
        "--no-check-vma" not in given,
        typed,
    )
    mesh = None
    if "--mesh" in given:
        mesh = signature.parse_mesh(given["--mesh"][0], namespace, for_a_plan=not options.runs)
    try:
        if "--search" in given:
            return cells.search(cell, namespace, mesh, options)
        return cells.run(
            cell,
            namespace,
            mesh,
            options,
            name=name,
            check="--check" in given,
            quiet="--quiet" in given,
        )
    except Exception as error:
        # The frames between here and the cell's own line are of no use to anyone.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != filename:
            frames = frames.tb_next
        raise error.with_traceback(frames or error.__traceback__) from error.__cause__


def _cell_number(shell: Any) -> int:
    """IPython 9 counts the next cell before this one has run."""
    return (
        max(len(shell.history_manager.input_hist_raw) - 1, 0)
        if shell.history_manager
        else shell.execution_count
    )
