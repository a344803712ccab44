"""Traces a jaxpr's equations again, under another mesh and on other types."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardbook.engine.interop import internals, jaxprs
from shardbook.engine.interop.aliases import Array, Aval, Equation, Jaxpr, Var


class Retracing(ABC):
    """The shardings in the equations' parameters are dropped."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    @abstractmethod
    def typed(self, aval: Aval) -> Any:
        """The new type of a jaxpr's input."""

    def param(self, key: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self.param(key, item) for item in value)
        if isinstance(value, NamedSharding):
            return NamedSharding(self.param(key, value.mesh), PartitionSpec())
        if isinstance(value, Mesh | AbstractMesh) and not value.empty:
            return self._mesh if isinstance(value, Mesh) else jax.sharding.get_abstract_mesh()
        return value

    def apply(self, equation: Equation, operands: list[Array]) -> list[Array]:
        equation = jaxprs.map_bodies(equation, self.retraced)
        params = {key: self.param(key, value) for key, value in equation.params.items()}
        return jaxprs.apply(internals.in_present_context(equation.replace(params=params)), operands)

    def evaluate(
        self, equations: Sequence[Equation], known: dict[Var, Array], results: Sequence[Var]
    ) -> list[Array]:
        def read(atoms: Sequence[Var]) -> list[Array]:
            return [known[x] if jaxprs.is_variable(x) else x.val for x in atoms]

        for equation in equations:
            known.update(zip(equation.outvars, self.apply(equation, read(equation.invars))))
        return read(results)

    def retraced(self, jaxpr: Jaxpr) -> Jaxpr:
        opened, constants = jaxprs.opened(jaxpr), getattr(jaxpr, "consts", ())

        def function(*arguments: Array) -> list[Array]:
            known = dict(zip((*opened.constvars, *opened.invars), (*constants, *arguments)))
            return self.evaluate(opened.eqns, known, opened.outvars)

        closed = jax.make_jaxpr(function)(*(self.typed(v.aval) for v in opened.invars))
        return closed if isinstance(jaxpr, core.ClosedJaxpr) else closed.jaxpr
