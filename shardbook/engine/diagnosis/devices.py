"""Arrays and meshes that do not agree on their devices, on the order of those, or on their axes."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from shardbook.analysis.findings.draft import grouped, with_code
from shardbook.engine.diagnosis.scene import Scene
from shardbook.engine.interop import layouts
from shardbook.engine.reflect import callers
from shardbook.model.caller import Caller
from shardbook.model.layout import Spec, axes_in
from shardbook.model.notation import is_code, spec_as_python, variable_of
from shardbook.model.units import format_ids, some_of

_PARTY = re.compile(
    r"(?:Got|and) (.+?) (?:and )?(?:with )?device ids (\[[\d, ]*\]) on platform (\w+)"
)
_MESH = re.compile(r"Mesh\(([^()]*), axis_types=\(([^()]*)\)")


class _Party(NamedTuple):
    name: str
    ids: list[int]
    platform: str
    is_argument: bool

    @property
    def place(self) -> str:
        plural = "s" * (len(self.ids) > 1)
        ids = format_ids(self.ids) if self.ids == sorted(self.ids) else _in_order(self.ids)
        return f"{self.platform} device{plural} {ids}"


def _in_order(ids: list[int]) -> str:
    return ", ".join(map(str, ids[:8])) + ", …" * (len(ids) > 8)


def _party(what: str, ids: str, platform: str) -> _Party:
    argument = re.match(r"argument (.+?) of ", what)
    name = argument[1] if argument else f"the mesh of the {what.removesuffix(' inside jit')}"
    name = "the mesh that is set" if "context mesh" in what else name
    return _Party(name, json.loads(ids), platform, bool(argument))


def _ids(sharding: Sharding) -> list[int]:
    if isinstance(sharding, NamedSharding):
        return [device.id for device in sharding.mesh.devices.flat]  # type: ignore[union-attr]
    return sorted(map(attrgetter("id"), sharding.device_set))


def _spec_at_home(own: Sharding | None, home: _Party, its_home: Sharding | None) -> Spec:
    """Its own, if that mesh has the axes."""
    if not (isinstance(own, NamedSharding) and home.ids[1:]):
        return ()
    spec = layouts.plain_spec(own.spec)
    sizes = its_home.mesh.shape if isinstance(its_home, NamedSharding) else own.mesh.shape
    return spec if all(sizes.get(a) == own.mesh.shape[a] for a in axes_in(spec)) else ()


def _moving(
    specs: Mapping[str, Spec], mesh: str, caller: Caller, *, keeps_specs: bool
) -> list[str]:
    """The code for one variable's leaves. Its others that are arrays go with them."""

    def put(name: str, spec: str) -> str:
        return f"jax.device_put({name}, jax.NamedSharding({mesh}, {spec}))"

    if caller.can_assign(list(specs)):
        forms = (put("…", f"jax.{spec_as_python(spec)}") for spec in specs.values())
        return list(map(caller.assignment, specs, forms))
    leaf = put("leaf", "getattr(leaf.sharding, 'spec', jax.P())" if keeps_specs else "jax.P()")
    each = f"lambda leaf: {leaf} if isinstance(leaf, jax.Array) else leaf"
    return [caller.assignment(variable_of(next(iter(specs))), f"jax.tree.map({each}, …)")]


def _moves(stray: _Party, home: _Party, shardings: Mapping[str, Sharding], caller: Caller) -> str:
    """Every argument that is not at home."""
    its_home = shardings.get(home.name)
    is_borrowed = isinstance(its_home, NamedSharding) and is_code(home.name)
    mesh = f"{caller.as_passed(home.name)}.sharding.mesh"
    if not is_borrowed:
        mesh = callers.mesh_at_the_call(lambda x: [*x.device_ids.flat] == home.ids) or "mesh"
    names = [name for name, sharding in shardings.items() if _ids(sharding) != home.ids]
    specs = {x: _spec_at_home(shardings.get(x), home, its_home) for x in [*shardings, stray.name]}
    code = caller.naming(names or [stray.name])
    for leaves in grouped(names or [stray.name], variable_of):
        tree = [name for name in shardings if variable_of(name) == variable_of(leaves[0])]
        split = [name for name in tree if not shardings[name].is_fully_replicated]
        keeps_specs = bool(split) and all(map(specs.get, split))
        code += _moving(
            {name: specs[name] for name in leaves}, mesh, caller, keeps_specs=keeps_specs
        )
    whither = f"the mesh of {home.name}" if home.is_argument else home.name
    hint = ". P() copies an array to every device, so name an axis for a batch" * (
        len(stray.ids) == 1
    )
    if not (is_borrowed or hint):
        hint = ", with that mesh's own names for the axes"
    sentence = f"Move {some_of(names or [stray.name])} to {whither} before the call{hint}:"
    return with_code(sentence, *code)


def incompatible(text: str, shardings: Mapping[str, Sharding], caller: Caller) -> str | None:
    """``shardings`` are those of the arguments that are committed."""
    parties = [_party(*found) for found in _PARTY.findall(text)]
    if len(parties) != 2:
        return None
    home, stray = sorted(parties, key=lambda party: (party.is_argument, -len(party.ids)))
    if len(stray.ids) == 1 and stray.is_argument:
        cause = (
            f"{stray.name} is committed to {stray.place}, but {home.name} is on {home.place}. jit "
            "moves only arrays that no device_put has placed."
        )
    elif (sorted(stray.ids), stray.platform) == (sorted(home.ids), home.platform):
        cause = (
            f"{stray.name} and {home.name} have the same devices in another order: "
            f"{_in_order(stray.ids)} against {_in_order(home.ids)}. One program has one order, and "
            "jax.make_mesh and Mesh(jax.devices(), …) need not give the same."
        )
    else:
        cause = (
            f"{stray.name} is on {stray.place}, but {home.name} is on {home.place}. One program "
            "runs on one set of devices."
        )
    cause = f"The {cause[4:]}" if cause.startswith("the ") else cause
    if (
        stray.is_argument
        and not home.is_argument
        and len(home.ids) == 1
        and "set" in home.name.split()
    ):
        moves = _moves(stray, home, shardings, caller)
        return f"{cause}\n{moves}\nOr set {stray.name}'s mesh for the call."
    if stray.is_argument and not home.is_argument and len(home.ids) == 1:
        return f"{cause}\nGive that a NamedSharding on {stray.name}'s mesh, or a bare spec."
    if not stray.is_argument:
        return f"{cause}\nUse one mesh for both, or give a bare spec in place of a NamedSharding."
    return f"{cause}\n{_moves(stray, home, shardings, caller)}"


def _mesh_in_words(axes: str, kinds: str) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in re.findall(r"'([^']*)': (\d+)", axes))
    return f"{sizes} ({', '.join(dict.fromkeys(re.findall(r'[A-Z][a-z]+', kinds)))})"


def _words_for(mesh: Mesh | AbstractMesh) -> str:
    found = _MESH.search(str(mesh))
    return _mesh_in_words(*found.groups()) if found else ""


NESTED_UNDER_GRAD = (
    "A shard_map here is inside another. JAX fails to keep the inner one's values for the "
    "backward pass, as it gives them the outer one's axes too.\n"
    "Give the inner one its function as jax.checkpoint(f), which keeps none. Or use one shard_map "
    "for all those axes."
)


def nested_on_an_old_jax(scenes: Sequence[Scene]) -> str | None:
    """A spec of the user's can mix axes so too, but then with no gradient as well."""
    only_then = (scene.under_grad() is not scene for scene in scenes[:1])
    return NESTED_UNDER_GRAD if any(only_then) else None


NESTED_ON_ALL_AXES = (
    "This shard_map is inside another, which has made all of the mesh's axes manual, so its "
    "arguments are blocks already.\nCall its function directly; or give each shard_map its own "
    "axis_names."
)


def unlike_meshes(text: str, scenes: Sequence[Scene]) -> str | None:
    """Their devices may well be the same, but not their axes' names, sizes or kinds."""
    meshes = [_mesh_in_words(*found) for found in _MESH.findall(text)]
    is_pmap = len(meshes) == 2 and "_internal_pmap_axis_name" in meshes[1]
    if len(meshes) == 2 and "Manual" in meshes[0] and "passed to shard_map" in text:
        if is_pmap:
            return "This pmap is inside a shard_map, where there is one device.\nUse jax.vmap."
        return (
            f"This shard_map is inside another, where the mesh is {meshes[0]}. An axis can be made "
            "manual only once.\nIf the outer one has all its axes, call its function directly. "
            "Otherwise leave out its mesh, and give each shard_map its own axis_names."
        )
    if (
        len(meshes) == 2
        and "Manual" in meshes[1]
        and "Manual" not in meshes[0]
        and "context mesh" in text
    ):
        return (
            "This reads a block that was made inside a shard_map, and got out by a side effect, as "
            "when a list or a module's state is changed there.\nReturn it from the shard_map's "
            "function, with a spec in out_specs."
        )
    if len(meshes) != 2 or meshes[0] == meshes[1] or any("Manual" in mesh for mesh in meshes):
        return None
    first, second = meshes
    if is_pmap:
        return (
            f"pmap makes a mesh of its own, but {first} is set.\nUse jax.vmap in its place, which "
            "keeps the split of the first dimension, or jax.shard_map."
        )
    if "passed to shard_map" in text:
        return (
            f"The mesh that is set is {first}, but shard_map is given {second}.\nLeave out its "
            "mesh, and name the axes of the one that is set; or first set its own with "
            "jax.set_mesh."
        )
    homes: dict[str, str] = {}
    for node, value in scenes[0].parts_stored() if scenes else ():
        if layouts.is_jax_array(value):
            homes[_words_for(jax.typeof(value).sharding.mesh)] = ast.unparse(node)
    home, stray = homes.get(first), homes.get(second, "")
    if "context mesh" in text and second.replace("Explicit", "Auto") == first:
        return (
            f"The axes are Auto here, as under auto_axes, but {stray or 'an array'} is still on "
            f"{second}.\nPass it to auto_axes by position: it converts neither keywords nor what "
            "its function closes over."
        )
    whose = "The mesh that is set is" if "context mesh" in text else f"{home or 'One array'} is on"
    mesh = callers.mesh_at_the_call(lambda x: _words_for(x) == first) or "mesh"
    return with_code(
        f"{whose} {first}, but {stray or 'another array'} is on {second}. One operation works on "
        f"one mesh.\nWhere {stray or 'that array'} is made, place it on the first, with its spec:",
        f"jax.device_put({stray or '…'}, jax.NamedSharding({mesh}, jax.P(…)))",
    )
