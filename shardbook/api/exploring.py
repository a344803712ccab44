"""``explore``."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from shardbook.api import meshes
from shardbook.api.picture import Picture
from shardbook.engine import demos
from shardbook.engine.interop import devices, layouts, specs, trees
from shardbook.model.errors import ShardbookError
from shardbook.model.layout import Layout, Spec
from shardbook.model.mesh import MeshInfo
from shardbook.model.record import Collective
from shardbook.views.render.document import Paragraph
from shardbook.views.widgets import playground
from shardbook.views.widgets.sliders import sliders_widget

_MOST_REMEMBERED = 16


def explore(
    function: Callable[..., Picture] | Sequence[int] | None = None,
    /,
    *,
    shape: Sequence[Any] | None = None,
    mesh: Any = None,
    spec: Any = None,
    **sliders: Iterable[Any],
) -> Picture:
    """A playground for layouts, resharding, collectives and ragged exchanges.

    >>> shardbook.explore(shape=(16, 8), mesh={"x": 4, "y": 2}, spec=P("x"))

    Given a function that returns a picture or a report, it calls that as sliders move:

    >>> shardbook.explore(lambda skew: shardbook.explain(layer, tokens, skew), skew=[0.0, 1.0, 2.0])

    Args:
        function: Takes each slider's value by name, and returns a picture or a report. A shape
            in its place is the playground's.
        shape: The playground's first array's. The default is ``(8, 8)``.
        mesh: Its first mesh, or that mesh's sizes.
        spec: Its first spec.
        **sliders: Each slider's values. If the function takes a ``shape``, ``mesh`` or ``spec``,
            those are sliders too.

    Returns:
        A ``Picture``, which is live in a notebook.
    """
    if isinstance(function, tuple | list) and shape is None:
        function, shape = None, function
    if function is not None or sliders:
        named = {"shape": shape, "mesh": mesh, "spec": spec}
        sliders |= {
            name: values for name, values in named.items() if _takes(function, name, values)
        }
        return _with_sliders(
            function, {name: _values(name, values) for name, values in sliders.items()}
        )
    shape = (8, 8) if shape is None else shape
    if not (
        isinstance(shape, tuple | list)
        and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)
    ):
        raise ShardbookError(f"{shape!r} is no shape.\nWrite explore((16, 8)).")
    sizes = (
        {"x": 4, "y": 2} if mesh is None else dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    )
    info = playground.imagined_mesh(sizes)
    chosen: Spec
    if spec is None:
        chosen = tuple(
            (axis,) if n % size == 0 else () for n, (axis, size) in zip(shape, sizes.items())
        )
    else:
        (written,) = specs.specs_for("x", trees.leaves_of("x", 0), spec)
        specs.check("x", shape, written, jax.sharding.AbstractMesh(info.sizes, info.axes))
        chosen = layouts.plain_spec(written)
    start = Layout(tuple(shape), "float32", 4).with_spec(chosen, info)
    engine = playground.Engine(
        demos.placement_code,
        _plan_reshard,
        tuple(demos.COLLECTIVES),
        lambda info, name, axis: demos.run_collective(_real(info.shape), name, axis),
        lambda counts: demos.run_exchange(_real({"x": len(counts)}), np.array(counts)),
    )
    still = playground.layout_document(start, demos.placement_code(start))
    return Picture(still, lambda: playground.Playground(start, engine).widget)


def _takes(function: Any, name: str, values: Any) -> bool:
    if values is None or not callable(function):
        return False
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _real(sizes: dict[str, int]) -> Mesh:
    """Uses the devices that there are: a control must not reset JAX's backend."""
    meshes.setup()
    needed, have = math.prod(sizes.values()), max(jax.device_count(), len(devices.cpus()))
    # Beside an accelerator, simulated devices are apart from its backend.
    if needed > have and jax.default_backend() == "cpu":
        raise ShardbookError(
            f"This needs {needed} devices, and there are {have}. Run "
            f"shardbook.setup({needed}), and click this tab again."
        )
    return meshes.mesh(sizes)


def _plan_reshard(before: Layout, after: Layout) -> Sequence[Collective]:
    """A plan gets devices of its own, if JAX has too few."""
    assert isinstance(before.mesh, MeshInfo)
    mesh = devices.make_mesh(before.mesh.shape, explicit=False, platform=None, for_a_plan=True)
    typed = jax.ShapeDtypeStruct(before.shape, before.dtype)
    return demos.plan_reshard(
        typed, *(demos.named_sharding(mesh, x) for x in (before, after))
    ).collectives


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    found = list(values) if isinstance(values, Iterable) else []
    if not found:
        raise ShardbookError(
            f"The slider {name} needs a list of values, not {values!r}.\nWrite {name}=[0, 1, 2]."
        )
    return found


def _with_sliders(function: Any, options: dict[str, list[Any]]) -> Picture:
    if not callable(function) or not options:
        raise ShardbookError(
            "Sliders need a function and its values.\nWrite explore(f, skew=[0, 1, 2]), or "
            "explore(shape=(8, 8))."
        )

    @lru_cache(maxsize=_MOST_REMEMBERED)
    def visited(*positions: int) -> Picture:
        picture = function(**{name: x[at] for (name, x), at in zip(options.items(), positions)})
        if not isinstance(picture, Picture):
            raise ShardbookError(
                f"The function returned a {type(picture).__name__}.\nReturn explain(…) or draw(…)."
            )
        return picture

    heading = Paragraph(", ".join(f"{name}={x[0]}" for name, x in options.items()), "heading")
    still = [heading, *visited(*[0] * len(options))._document]
    return Picture(still, lambda: sliders_widget(options, lambda *at: visited(*at)._widget()))
