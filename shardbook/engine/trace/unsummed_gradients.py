"""The sum that a gradient under ``shard_map`` lacks, where each device has only its own."""

from __future__ import annotations

from shardbook.engine.interop import jaxprs
from shardbook.engine.reflect import syntax
from shardbook.engine.trace.blocks import Axes, split_axes
from shardbook.engine.trace.gradient_forms import Gradient
from shardbook.engine.trace.gradient_scales import GradientScales
from shardbook.engine.trace.sites import Site, Sites
from shardbook.model.notation import axes_as_python


def _gradient_call(step: Site) -> Site | None:
    """The outermost around a step of a backward pass, as a loss may hold another."""
    callers = [site.as_made_by(at) for site in step.lineage() for at in site.calls]
    on_blocks = (x for x in callers[::-1] if x.parent and x.parent.is_manual)
    return next((x for x in on_blocks if Gradient(x, ()).is_known), None)


class UnsummedGradients:
    def __init__(self, sites: Sites) -> None:
        meshes = (x.equation.params["mesh"] for x in sites.all if x.primitive == "shard_map")
        self._scales = GradientScales(sites, dict(x for mesh in meshes for x in mesh.shape.items()))
        self._split: set[str] = set()
        """These axes split a leaf, as of a device's own experts, which a sum would mix."""
        for site in (x for x in sites.all if not x.backward and x.is_manual):
            ends = (x for body in jaxprs.bodies(site.equation) for x in body.outvars)
            for atom in (*site.equation.invars, *ends):
                if (maker := sites.maker(atom)) and maker.backward:
                    self._split |= split_axes(self._scales.of(atom))

    def combined(self, step: Site, axes: Axes) -> tuple[Site, list[syntax.Edit]]:
        """No edits in a loop, where one sum after the last step may do."""
        caller, name = _gradient_call(step), self._scales.sum_for(axes)
        if not (caller and caller.parent and name and self._split.isdisjoint(axes)):
            return step, []
        is_repeated = caller.parent.in_loop or syntax.is_in_a_loop(caller.calls[0])
        return caller, [] if is_repeated else Gradient(caller, axes).combined(name)

    def advice(self, axes: Axes) -> str:
        name = self._scales.sum_for(axes)
        fix = f"Take jax.lax.{name or 'psum'}(…, {axes_as_python(axes)}) of the gradient"
        return fix + (
            "." if name else ", or pmean if each device's loss is the mean of its own rows."
        )
