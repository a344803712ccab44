"""Programs as cells. The training steps each give ``step`` and ``args``."""

SHAPED = """
mesh = shardbook.mesh(data=2, model=4)
def shaped(shape, *spec, dtype='float32'):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))
def by_rules(tree):
    rules = {'up': (None, 'model'), 'down': ('model', None)}
    def leaf(path, x):
        spec = next((s for name, s in rules.items() if name in jax.tree_util.keystr(path)), ())
        spec = spec[::-1] if 'weight' in jax.tree_util.keystr(path) else spec
        return shaped(x.shape, *(spec if x.ndim == 2 else ()))
    return jax.tree.map_with_path(leaf, tree)
def descending(loss):
    def step(params, x):
        new = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))
        return jax.tree.map(lax.with_sharding_constraint, new, shardings)
    return step
def arguments(params):
    global shardings
    shardings = jax.tree.map(lambda leaf: leaf.sharding, params)
    return params, shaped((64, 128), 'data')
"""

MLP = """
def matmul(a, b):
    return jnp.einsum('bi,io->bo', a, b)
def layer(h, w):
    wide = jax.nn.gelu(matmul(h, w['up']) + w['bias'])
    return h + matmul(wide, w['down'])
def loss(params, h):
    for w in params:
        h = layer(h, w)
    return jnp.square(h).mean()
def mlp(layers, widening=0):
    widths = (512 + widening * n for n in range(layers))
    return [dict(up=shaped((128, n), None, 'model'), bias=shaped((n,), 'model'), down=shaped((n, 128), 'model')) for n in widths]
step, args = descending(loss), arguments(mlp(10))
"""

LINEN = """
import flax.linen as nn
class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        return h + self.feed(h)
    def feed(self, h):
        wide = nn.gelu(nn.Dense(512, name='up')(h))
        return nn.Dense(128, name='down')(wide)
class Net(nn.Module):
    @nn.compact
    def __call__(self, h):
        for _ in range(3):
            h = Block()(h)
        return h
step = descending(lambda params, x: jnp.square(Net().apply(params, x)).mean())
args = arguments(by_rules(jax.eval_shape(Net().init, jax.random.key(0), jnp.ones((1, 128)))))
"""

NNX = """
from flax import nnx
class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)
    def __call__(self, h):
        wide = nnx.gelu(self.up(h))
        return h + self.down(wide)
class Net(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Sequential(*(Block(rngs) for _ in range(3)))
    def __call__(self, h):
        return self.body(h)
graph, state = nnx.split(Net(nnx.Rngs(0)))
step = descending(lambda state, x: jnp.square(nnx.merge(graph, state)(x)).mean())
args = arguments(by_rules(state))
"""

EQUINOX = """
import equinox as eqx
class Block(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    def __call__(self, h):
        wide = jax.nn.gelu(self.up(h))
        return h + self.down(wide)
class Net(eqx.Module):
    blocks: list
    def __call__(self, h):
        for block in self.blocks:
            h = block(h)
        return h
key = jax.random.key(0)
net = Net([Block(eqx.nn.Linear(128, 512, key=key), eqx.nn.Linear(512, 128, key=key)) for _ in range(3)])
step = descending(lambda net, x: jnp.square(jax.vmap(net)(x)).mean())
args = arguments(by_rules(net))
"""

LAYER = """
%mesh x=4
counts = np.array([[1, 2, 0, 1], [2, 0, 1, 1], [0, 1, 3, 0], [1, 1, 1, 1]])
rows = np.arange(1.0, 17)
def send(v, room, *numbers):
    return lax.ragged_all_to_all(v, jnp.zeros_like(v, shape=room), *numbers, axis_name='x')
def layer(v, sizes, keep=6):
    starts, sizes, landings, got = shardbook.ragged_offsets(sizes, 'x')
    inbox = send(v, 6, starts, sizes, landings, got)
    arrivals = jnp.cumsum(got) - got
    kept = jnp.clip(keep - arrivals, 0, got)
    homes, expected = (lax.all_to_all(n, 'x', 0, 0, tiled=True) for n in (starts, kept))
    home = send(10 * inbox, 4, arrivals, kept, homes, expected)
    return home
mesh = shardbook.mesh(x=4)
def mapped(keep):
    return jax.shard_map(lambda v, n: layer(v, n[0], keep), mesh=mesh, in_specs=P('x'), out_specs=P('x'))
"""
LAYER_CELL = "%%shard_map rows[x] counts[x] -> out[x]\nout = layer(rows, counts[0], {})"
