"""A function's layout as plain JAX."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator

import jax

from shardbook.analysis.rules import rules_for
from shardbook.engine.search.laid_out import LaidOut
from shardbook.engine.trials.wording import Wording
from shardbook.model.changes import Constrain, Pin
from shardbook.model.layout import trimmed
from shardbook.model.notation import spec_as_python

_SHARDINGS = """\
def shardings(name, tree):
    def first_rule(path, _):
        path = f"/{name}{jax.tree_util.keystr(path)}"
        return jax.NamedSharding(mesh, next(x for end, x in rules.items() if path.endswith(end)))

    return jax.tree.map_with_path(first_rule, tree)
"""


def as_comments(text: str) -> list[str]:
    return textwrap.indent(text, "# ").splitlines()


def _rules(layout: LaidOut) -> Iterator[str]:
    """One set serves the arguments and the results, since state ends in the same keys."""
    _, arguments, results = layout.searched.call
    specs = {
        (f"/{leaf.variable}", *(jax.tree_util.keystr((key,)) for key in leaf.path)): spec
        for role, split in (("input", arguments), ("output", results))
        for leaf in split.traced
        for spec in [trimmed(layout.specs[role, leaf.name])]
    }
    yield "# An array takes the first rule that its path ends in."
    yield "rules = {"
    yield from (f"    {end!r}: jax.{spec_as_python(x)}," for end, x in rules_for(specs).items())
    yield "}"


def _jit(layout: LaidOut) -> Iterator[str]:
    searched, names = layout.searched, list(layout.arguments)
    title = searched.program.title if searched.program.title.isidentifier() else "f"
    placed = [f"    shardings({x!r}, {x})," for x in names if x not in layout.static]
    static = [f"static_argnums={layout.positions(layout.static)}"] if layout.static else []
    donated = [f"donate_argnums={layout.positions(layout.donated)}"] if layout.donated else []
    out, listed = next(iter(searched.call.results.skeleton.roots)), ", ".join(names)
    yield f"def sharded({title}, {listed}):"
    yield f"    {out} = jax.jit({', '.join([title, *static])}).eval_shape({listed})"
    yield "    return jax.jit("
    after = [f"out_shardings=shardings({out!r}, {out})", *static, *donated]
    lines = [f"{title},", "in_shardings=(", *placed, "),", *(f"{option}," for option in after)]
    yield from (f"        {line}" for line in lines)
    yield "    )"


def _constraints(layout: LaidOut) -> Iterator[str]:
    changes, searched = layout.proposal.changes, layout.searched
    written = tuple(change for change in changes if isinstance(change, Constrain))
    if written:
        yield "# The specs hold only with these changes to your code."
        yield from as_comments(Wording(searched.program, has_mesh=False).of(written))
    pins = Counter(
        (x.source.where, x.spec) for x in changes if isinstance(x, Pin) and not x.is_backward
    )
    if pins:
        yield "# `function` also has constraints on results that no one expression of yours gives:"
    for (where, spec), count in pins.items():
        times = f", {count} times" if count > 1 else ""
        yield f"#     {where}: with_sharding_constraint(…, jax.{spec_as_python(spec)}){times}"


def plain_jax(layout: LaidOut) -> str:
    axes, sizes = zip(*layout.proposal.mesh)
    kinds = [f"jax.sharding.AxisType.{kind.name}" for kind in layout.mesh.axis_types]
    is_alike = len(set(kinds)) == 1 < len(kinds)
    types = f"({kinds[0]},) * {len(kinds)}" if is_alike else f"({', '.join(kinds)},)"
    parts = [
        f"import jax\n\nmesh = jax.make_mesh({sizes}, {axes}, {types})",
        "\n".join(_rules(layout)) + "\n",
        _SHARDINGS,
        "\n".join(_jit(layout)) + "\n" if layout.suits_jit and not layout.searched.kwargs else "",
        "\n".join(_constraints(layout)),
    ]
    return "\n\n".join(filter(None, parts)).rstrip() + "\n"
