"""The magics themselves. The engine is imported only when one runs, so that loading is quick."""

from __future__ import annotations

from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.prefilter import AutoMagicChecker, PrefilterChecker

from shardbook.api.meshes import setup
from shardbook.magics.options import OPTIONS


@magics_class
class ShardMagics(Magics):
    @no_var_expand
    @line_magic
    def mesh(self, line: str) -> None:
        """Set and draw the mesh for later magic cells. Ordinary cells are not affected.

        Examples::

            %mesh x=4 y=2
            %mesh data=-1 model=2 --explicit
            %mesh my_mesh
            %mesh

        One size may be -1. With a Mesh, adopt it; with nothing, draw the current one.

        --explicit      Explicit axes. The default is Auto.
        --platform cpu  Choose the devices. The default is accelerators if there are enough,
                        else simulated CPU devices.
        """
        from shardbook.api import drawing, session
        from shardbook.magics.signature import parse_mesh

        assert self.shell
        mesh = parse_mesh(line, self.shell.user_ns, session.known_mesh())
        if line.split("#")[0].strip():
            session.current_mesh = mesh
        drawing.draw(mesh)._ipython_display_()

    @no_var_expand
    @cell_magic
    def shard_jit(self, line: str, cell: str) -> Any:
        """Run the cell under jax.jit, and show where its arrays live and what moves.

        Example::

            %%shard_jit a[x, y] b[y, _] -> c[x, _]
            c = a @ b

        The signature is INPUTS [-> OUTPUTS]. An entry is a[x, _], a[(x, y), _], a=P('x'), or
        just a: an input then keeps its sharding, and the compiler chooses an output's.
        Without ->, every assigned name that does not start with _ leaves the cell.

        --mesh EXPR        A mesh for this cell alone: a Mesh, or "x=2 y=4".
        --name f           Also bind the cell as a jitted function f.
        --quiet            Show no picture. Errors and warnings still appear.
        --check            Compare every output with the same cell on one device.
        --plan             Compile and report, but run and assign nothing.
        --target T         Plan for other hardware, such as v5e:16x16.
        --ignore CODE      Silence findings by code.
        --no-trials        Do not compile again to try the findings' fixes.
        --allow-divergent  Run a collective that only some devices may reach.
        """
        return self._run("shard_jit", line, cell)

    @no_var_expand
    @cell_magic
    def shard_map(self, line: str, cell: str) -> Any:
        """Run the cell on each device's blocks, under jax.jit(jax.shard_map(...)).

        Example::

            %%shard_map a[x, y] b[y, _] -> c[x, _]
            partial = a @ b
            c = jax.lax.psum(partial, "y")

        The signature is that of %%shard_jit. A value that differs between devices leaves the
        cell only if it has a spec.

        --manual x         Only these axes are manual.
        --no-check-vma     Pass check_vma=False.
        --mesh, --name, --quiet, --plan, --target, --ignore, --allow-divergent
                           As for %%shard_jit.
        """
        return self._run("shard_map", line, cell)

    def _run(self, kind: str, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        from shardbook.magics.cell_magic import run

        return run(self.shell, kind, line, cell)


def complete(shell: Any, event: Any) -> list[str] | None:
    magic = next((magic for magic in OPTIONS if event.line.lstrip().startswith(magic + " ")), None)
    word = event.text_until_cursor.split(" ")[-1]
    if magic is None or not word.startswith("-") or word.startswith("->"):
        return None
    # IPython replaces only the part of the word after its last delimiter.
    typed = len(word) - len(event.symbol)
    return [option[typed:] for option in OPTIONS[magic] if option.startswith(word)]


class _AnnotationChecker(PrefilterChecker):
    """IPython sees that ``mesh = …`` is no magic, but not that ``mesh: Mesh = …`` is none."""

    priority = AutoMagicChecker.priority.default_value - 1

    def check(self, line_info: Any) -> Any:
        assert self.prefilter_manager
        is_annotated = line_info.ifun == "mesh" and line_info.the_rest.startswith(":")
        return self.prefilter_manager.get_handler_by_name("normal") if is_annotated else None


def load(shell: Any) -> None:
    setup()
    first_time = "ShardMagics" not in shell.magics_manager.registry
    shell.register_magics(ShardMagics)
    if first_time:
        _AnnotationChecker(shell=shell, prefilter_manager=shell.prefilter_manager)
        shell.set_hook("complete_command", complete, re_key=r"\s*%%?(mesh|shard_jit|shard_map)")
