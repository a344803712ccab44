"""The pieces of plain JAX that do not depend on the cell."""

from __future__ import annotations

from jax.sharding import Mesh

ARRAYS_BY_NAME = """\
# jit takes and gives only arrays, sorts dicts and unties aliases. So the arrays go by name.
def one_level(tree):
    answers = iter([False])
    return jax.tree_util.tree_flatten_with_path(tree, lambda _: next(answers, True))


def with_arrays(tree, path, arrays, made, in_place=False):
    if path in arrays:
        return arrays[path]
    if id(tree) in made:
        return made[id(tree)][1]
    if not any(name.startswith((path + ".", path + "[")) for name in arrays):
        return tree
    children, structure = one_level(tree)
    is_plain = type(tree) in (dict, list)
    new = tree.copy() if is_plain and not in_place else tree
    made[id(tree)] = tree, new
    paths = [(x, path + jax.tree_util.keystr(k)) for k, x in children]
    built = structure.unflatten([with_arrays(*pair, arrays, made, in_place) for pair in paths])
    for (key,), _ in children if is_plain else ():
        key = key.key if type(tree) is dict else key.idx
        new[key] = built[key]
    made[id(tree)] = tree, new if is_plain else built
    return made[id(tree)][1]
"""
ARRAYS_OF = """\
def arrays_of(tree, path, names):
    if path in names:
        return {path: tree}
    if not any(name.startswith((path + ".", path + "[")) for name in names):
        return {}
    parts = (arrays_of(x, path + jax.tree_util.keystr(k), names) for k, x in one_level(tree)[0])
    return {name: array for part in parts for name, array in part.items()}
"""
ALL_ARRAYS = """\
def all_arrays(tree, name):
    found = {name + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}
    return {key: x for key, x in found.items() if isinstance(x, jax.Array | np.ndarray)}
"""
FIRST_RULE = """\
def first_rule(name, rules):
    return next(choice for end, choice in rules.items() if name.endswith(end))
"""
BY_NAME = """\
def by_name(tree, name, rules):
    return {key: first_rule(key, rules) for key in all_arrays(tree, name)}
"""
BY_PATH = """\
def by_path(tree, rules):
    return jax.tree.map_with_path(lambda p, _: first_rule(jax.tree_util.keystr(p), rules), tree)
"""
IN_ORDER = """\
def in_order(tree, like):
    # jit sorts dicts.
    def ordered(x, old):
        return {key: in_order(x[key], old[key]) for key in old} if type(x) is dict else x

    return jax.tree.map(ordered, tree, like, is_leaf=lambda x: type(x) is dict)
"""


def mesh_code(mesh: Mesh, name: str = "mesh") -> list[str]:
    devices = list(mesh.devices.flat)
    pool = f"jax.devices({devices[0].platform!r})"
    everything = devices[0].client.devices()
    chosen = f"{pool}[:{len(devices)}]"
    if devices != everything[: len(devices)]:
        chosen = f"[{pool}[i] for i in {[everything.index(device) for device in devices]}]"
    types = "".join(f"jax.sharding.AxisType.{kind.name}, " for kind in mesh.axis_types)
    lines = ["import jax", "import numpy as np", ""]
    if devices[0].platform == "cpu" and not mesh.is_multi_process:
        lines += [
            "# In a new process, first: "
            f"jax.config.update('jax_num_cpu_devices', {len(everything)})"
        ]
    return [
        *lines,
        f"{name} = jax.sharding.Mesh(",
        f"    np.reshape({chosen}, {mesh.devices.shape}),",
        f"    {mesh.axis_names!r},",
        *([f"    axis_types=({types.rstrip()}),"] if "Explicit" in types else []),
        ")",
    ]
