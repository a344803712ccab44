"""On Explicit axes, following the errors must not lead to a costly program."""

from inspect import signature

import jax
import numpy as np
import pytest
from support import code_in, codes, counting_compilations, loud, sent, with_fix

import shardbook

SETUP = """
ones = lambda *shape: np.ones(shape, 'float32')
x, key, tokens = ones(8, 16, 64), jax.random.key(0), np.zeros((8, 16), 'int32')
w = dict(up=ones(64, 256), down=ones(256, 64))
wide = ones(1024, 1024)
"""
FSDP = "%%shard_jit x[data] tokens[data] w={'up': P('data', 'model'), 'down': P('model', 'data')}\n"
MESH = "%mesh data=2 model=4 --explicit"


@pytest.mark.parametrize(
    "body", ["y = jnp.tanh(x @ w['up']).reshape(8, 16, -1) @ w['down']", "y = w['down'][tokens]"]
)
def test_a_batch_keeps_the_axis_that_a_weight_has_too(bare_nb, body):
    assert "out_sharding=jax.P('data', None, None)" in bare_nb.refusal(SETUP, MESH, FSDP + body)


def test_a_new_value_is_resharded_and_not_the_variable_beside_it(bare_nb):
    body = "y = x + jax.sharding.reshard(x, P(None, None, 'data'))"
    said = bare_nb.refusal(SETUP, MESH, FSDP + body)
    assert "y = x + jax.sharding.reshard(jax.sharding.reshard(x, " in said


@pytest.mark.parametrize(
    ("first", "is_told"), [("twice(x, w['up'])", True), ("x @ w['up']", False)]
)
def test_a_helper_with_other_callers_is_said_to_need_their_specs(bare_nb, first, is_told):
    body = f"def twice(a, b):\n    c = a @ b\n    return c + a @ b\ny = twice({first}, w['down'])"
    said = bare_nb.refusal(SETUP, MESH, FSDP + body)
    assert ("That spec suits the call of twice on line 5." in said) == is_told


def followed(nb, cell):
    """Its report, once every error's fix is made."""
    nb.run(SETUP, MESH)
    for _ in range(4):
        try:
            return nb.report(cell)
        except shardbook.ShardbookError as error:
            cell = with_fix(cell, str(error))
    pytest.fail(cell)


WHOLE_BODIES = {
    "one function for both products": """
def linear(x, w):
    return x @ w
y = x + linear(jnp.tanh(linear(x, w['up'])), w['down']) + 1""",
    "an adapter beside each": """
def linear(x, w, twin):
    return x @ w + x @ twin
y = x + linear(jnp.tanh(linear(x, w['up'], 0 * w['up'])), w['down'], 0 * w['down']) + 1""",
    "one class for both": """
class Linear:
    def __init__(self, w): self.w = w
    def __call__(self, x):
        return jnp.einsum('btd,df->btf', x, self.w)
y = x + Linear(w['down'])(jnp.tanh(Linear(w['up'])(x))) + 1""",
    **{
        call: f"""
def layer(x, w):
    h = jnp.tanh(x @ w['up'])
    h = h @ w['down']
    return x + h + w['down'].mean(0)
y = {call}"""
        for call in [
            "layer(x, w)",
            "jax.vmap(lambda x: layer(x, w))(x)",
            "jax.vmap(layer, (0, None))(x, w)",
            "jax.vmap(lambda x: jax.checkpoint(layer)(x, w))(x)",
        ]
    },
}


@pytest.mark.parametrize("name", WHOLE_BODIES)
def test_following_the_errors_keeps_both_splits(bare_nb, name):
    report = followed(bare_nb, FSDP + WHOLE_BODIES[name].strip())
    products = 4 if "adapter" in name else 2
    assert loud(report) == [] and report._record.flops == products * (2 * 128 * 64 * 256) // 8
    np.testing.assert_allclose(bare_nb["y"], np.full((8, 16, 64), 1 + 256 * np.tanh(64) + 1))


@pytest.mark.parametrize("call", ["jax.vmap(model)(x[:, 0])", "rows(model, x[:, 0])"])
def test_an_equinox_model_is_parted_from_its_functions(bare_nb, call):
    pytest.importorskip("equinox")
    bare_nb.run(
        SETUP,
        "import equinox as eqx\nmodel = eqx.nn.MLP(64, 64, 256, 1, use_bias=False, key=key, use_final_bias=False)",
        "rows = eqx.filter_vmap(eqx.nn.MLP.__call__, in_axes=(None, 0))\nexpected = rows(model, x[:, 0])",
        "arrays, rest = eqx.partition(model, eqx.is_array)",
        "specs = jax.tree.unflatten(jax.tree.structure(arrays), [P('model'), P(None, 'model')])",
    )
    cell = f"%%shard_jit x[data] arrays=specs -> y\ndef f(model):\n    return {call}\ny = f(eqx.combine(arrays, rest))"
    bare_nb.run(MESH)
    report = bare_nb.report(with_fix(cell, bare_nb.refusal(cell)))
    assert report._record.flops == 2 * (2 * 8 * 64 * 256) // 8
    np.testing.assert_allclose(bare_nb["y"], bare_nb["expected"], atol=1e-5)


def test_a_cache_that_is_written_row_by_row_takes_the_rows_split(bare_nb):
    body = "y = jnp.zeros((8, 32, 64)).at[jnp.arange(8), tokens[:, 0]].set(x[:, 0])"
    followed(bare_nb, FSDP + body)
    assert bare_nb["y"].sharding.spec[0] == "data"
    np.testing.assert_array_equal(np.asarray(bare_nb["y"]).sum(2), [[64] + [0] * 31] * 8)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="older versions may accept it")
def test_queries_keep_their_heads_split_though_keys_lack_that(bare_nb):
    body = """q, k = (x @ w['up']).reshape(8, 16, 8, 32), jnp.concatenate([x] * 4, 2).reshape(8, 16, 8, 32)
y = jax.nn.dot_product_attention(q, k, k)"""
    followed(bare_nb, FSDP + body)
    assert bare_nb["y"].sharding.shard_shape((8, 16, 8, 32)) == (4, 16, 2, 32)


def test_experts_that_lack_their_axis_get_it_back(bare_nb):
    cell = """%%shard_jit x[data] e={{'router': P(), 'up': P('model', 'data'), 'down': {}}} -> y
def loss(e):
    routes = jnp.tanh((x @ e['router'])[..., None] * x[..., None, :16])
    h = jnp.einsum('btec,btd->ebcd', routes, x)
    h = jnp.einsum('ebcd,edf->ebcf', h, e['up'], out_sharding=P('model', 'data'))
    h = jnp.einsum('ebcf,efd->ebcd', jnp.tanh(h), e['down'], out_sharding=P('model', 'data'))
    return jnp.square(jnp.einsum('ebcd,btec->btd', h, routes)).mean()
y = jax.grad(loss)(e)"""
    bare_nb.run(
        SETUP,
        MESH,
        "x, e = ones(16, 32, 256), dict(router=ones(256, 4), up=ones(4, 256, 512), down=ones(4, 512, 256))",
    )
    usual = bare_nb.report(cell.format("P('model', None, 'data')"))
    finding, *_ = loud(bare_nb.report(cell.format("P(None, None, 'data')")).try_fixes())
    assert sent(bare_nb.report(finding.fixed_cell)) == sent(usual)


def test_a_bias_with_the_batchs_axis_is_gathered(bare_nb):
    said = bare_nb.refusal(SETUP, MESH, FSDP + "b = w['down'].mean(0)\ny = x + b")
    assert code_in(said) == "y = x + jax.sharding.reshard(b, jax.P(None))"


DRAWS = {
    "dropout": "y = wide * jax.random.bernoulli(key, 0.9, wide.shape)",
    "a mask": "y = jnp.where(jax.random.uniform(key, wide.shape) < 0.9, wide / 0.9, 0)",
    "noise": "noise = 0.1 * jax.random.normal(key, shape=wide.shape)\ny = wide + noise",
    "resharded": "y = jax.sharding.reshard(jax.random.uniform(key, wide.shape), P('data', 'model'))",
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_whole_draw_is_made_in_blocks_and_gives_the_same_numbers(bare_nb, name):
    if name == "dropout" and "out_sharding" not in signature(jax.random.bernoulli).parameters:
        pytest.skip("this JAX's bernoulli takes no out_sharding")
    before = bare_nb.report(SETUP, MESH, f"%%shard_jit wide[data, model] -> y\n{DRAWS[name]}")
    (finding,), expected = loud(before), np.asarray(bare_nb["y"])
    assert "Every device draws all of" in finding.message and "(4 MiB of" in finding.message
    after = bare_nb.report(finding.fixed_cell)
    assert codes(after) == [] and finding.tried["memory"][1] == after.memory.total
    assert after.memory.total < before.memory.total / 2
    np.testing.assert_array_equal(bare_nb["y"], expected)


@pytest.mark.parametrize(
    "body",
    [
        "y = wide @ jax.random.normal(key, (1024, 512))",
        "y = wide + jax.random.normal(key, wide.shape, out_sharding=P('data'))",
    ],
)
def test_a_draw_that_is_used_whole_or_made_in_blocks_is_no_finding(bare_nb, body):
    bare_nb.run(SETUP, "%mesh data=8 --explicit")
    with counting_compilations() as count:
        report = bare_nb.report(f"%%shard_jit wide[data] -> y\n{body}")
    assert "draws all of" not in report.text() and count() <= 2


def test_an_operand_with_a_spec_of_its_own_is_not_gathered(bare_nb):
    up = "jnp.matmul(x, w['up'], out_sharding=P('data', None, 'model'))"
    said = bare_nb.refusal(SETUP, MESH, f"{FSDP}y = jnp.tanh({up}) @ w['down']")
    assert said.endswith("w['down'], out_sharding=jax.P('data', None, None))")


ZERO = """
mesh = shardbook.mesh(data=8, explicit=True)
def tree(*spec):
    return [jax.device_put(np.ones((64, 64), 'float32'), jax.NamedSharding(mesh, P(*spec))) for _ in range(3)]
params, momentum, (x, *_) = tree(), tree('data'), tree('data')
def loss(params, x):
    return jnp.tanh(x @ params[0] @ params[1] @ params[2]).mean()
def step(params, momentum, x):
    momentum = jax.tree.map(jnp.add, momentum, jax.grad(loss)(params, x))
    return {}, momentum
with jax.set_mesh(mesh):
    report, new = shardbook.explain(step, params, momentum, x), jax.jit(step)(params, momentum, x)[0]
"""


def test_a_pytree_that_drifts_is_resharded_in_one_line(bare_nb):
    updated = "jax.tree.map(jnp.subtract, params, momentum)"
    bare_nb.run(ZERO.format(updated))
    (finding,) = loud(bare_nb["report"])
    assert finding.code == "layout-drift" and "Reshard out[0] where it is returned" in finding.fix
    assert not any(leaf.is_fully_replicated for leaf in bare_nb["new"])
    bare_nb.run(ZERO.format(code_in(finding.fix).replace("…", updated)))
    assert loud(bare_nb["report"]) == [] and all(x.is_fully_replicated for x in bare_nb["new"])
    assert finding.tried["bytes_sent"][1] == sent(bare_nb["report"])


def test_the_gradient_of_a_gathered_array_is_gathered_for_its_type(bare_nb):
    bare_nb.run(
        """
        mesh = shardbook.mesh(data=8, explicit=True)
        x = jax.ShapeDtypeStruct((64, 16, 512), 'float32', sharding=jax.NamedSharding(mesh, P('data')))
        def loss(x, labels):
            return (jax.nn.log_softmax(jax.sharding.reshard(jnp.sin(x), P())) * labels).sum(-1).mean()
        with jax.set_mesh(mesh):
            report = shardbook.explain(jax.grad(loss), x, x, trials=False)
        """
    )
    assert "Its type has no split over data" in bare_nb["report"].text()
    assert "no known reason" not in bare_nb["report"].text()


GATHERED = "h = jax.sharding.reshard(jnp.tanh(x @ w['up']), P('data'))\n"
TALL = "x, w = ones(8, 256, 64) / 64, {name: leaf / 256 for name, leaf in w.items()}"
PRODUCTS = {
    "an operator": "y = h @ w['down']",
    "in parentheses": "y = (h * 2) @ (  # down @ last\n    w['down']\n)",
    "a sign on the next line": "y = (h  # up @ first\n    @ w['down'])",
    "an einsum": "y = jnp.einsum('btf,fd->btd', h, w['down'])",
    "two products": "y = h @ w['down'] + jnp.dot(h * h, w['down'])",
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_split_that_is_kept_gets_the_out_sharding_that_it_then_needs(bare_nb, name):
    """The reshard is how people often silence the product's error."""
    bare_nb.run(SETUP, MESH, TALL)
    line = "%%shard_jit x[data] w={'up': P(None, 'model'), 'down': P('model')} -> y\n"
    with counting_compilations() as count:
        before = bare_nb.report(line + GATHERED + PRODUCTS[name])
    (finding,), expected = loud(before), np.asarray(bare_nb["y"])
    assert (
        finding.code == "repeated-work" and "out_sharding=jax.P('data', None, None)" in finding.fix
    )
    assert count() <= 6
    after = bare_nb.report(finding.fixed_cell)
    assert loud(after) == [] and finding.tried["bytes_sent"][1] == sent(after)
    products = 2 + (name == "two products")
    assert finding.tried["flops"][1] == products * 2 * 8 * 256 * 64 * 256 / 8
    np.testing.assert_allclose(bare_nb["y"], expected, rtol=1e-5)


def test_a_function_gets_that_out_sharding_too(bare_nb):
    source = """def layer(x, up, down):
    return jax.sharding.reshard(jnp.tanh(x @ up), P('data')) @ down"""
    bare_nb.run(
        SETUP,
        TALL,
        """mesh = shardbook.mesh(data=2, model=4, explicit=True)
specs = P('data'), P(None, 'model'), P('model')
given = jax.device_put((x, w['up'], w['down']), tuple(jax.NamedSharding(mesh, s) for s in specs))""",
    )
    call = "with jax.set_mesh(mesh):\n    report = shardbook.explain(layer, *given)"
    bare_nb.run(source, call)
    (finding,) = loud(bare_nb["report"])
    bare_nb.run(with_fix(source, finding.fix), call)
    assert codes(bare_nb["report"]) == []
    assert finding.tried["flops"][1] == 2 * 2 * 8 * 256 * 64 * 256 / 8


LEFT_TO_THE_COMPILER = """%%shard_jit tokens[data] table[_, data] up[data] down[_, data] -> g
def _loss(weights, tokens):
    table, up, down = weights
    h = table[tokens]
    h = h + jnp.tanh(h @ up) @ down
    return jnp.mean(h * h)
g = jax.grad(lambda w: jax.sharding.auto_axes(_loss)(w, tokens, out_sharding=P()))((table, up, down))"""


def test_a_split_that_is_lost_inside_auto_axes_gets_its_constraint(bare_nb):
    arrays = "table, up, down = ones(32, 256), ones(256, 1024), ones(1024, 256)"
    bare_nb.run(SETUP, arrays, "tokens = np.zeros((8, 256), 'int32')")
    before = bare_nb.report("%mesh data=8 --explicit", LEFT_TO_THE_COMPILER)
    (finding,) = loud(before)
    assert "the compiler chose" in finding.message and "with_sharding_constraint" in finding.fix
    after = bare_nb.report(finding.fixed_cell)
    assert loud(after) == [] and finding.tried["bytes_sent"] == [sent(before), sent(after)]
    # Each weight is gathered, and its gradient summed: three times its other blocks.
    assert sent(after) <= 3 * 7 / 8 * 4 * (32 * 256 + 2 * 256 * 1024) + 64 < sent(before) / 2


LINEN = """import flax.linen as nn, optax
from jax.sharding import auto_axes
class Net(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(4096, 512, name='embed')(tokens)
        for n in range(2):
            x = x + nn.MultiHeadDotProductAttention(8)(nn.LayerNorm()(x))
            x = x + nn.Dense(512, name=f'down{n}')(nn.gelu(nn.Dense(2048)(nn.LayerNorm()(x))))
        return nn.Dense(4096)(x)
def loss(params, tokens):
    logits = auto_axes(Net().apply)(params, tokens, out_sharding=P('data', None, 'model'))
    entropy = auto_axes(optax.softmax_cross_entropy_with_integer_labels)
    return entropy(logits, tokens, out_sharding=P('data')).mean()
def step(params, tokens):
    return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, tokens))
def spec(name, rank):
    if rank < 2 or 'bias' in name:
        return P()
    is_by_rows = any(part in name for part in ('down', 'embed', 'out'))
    return P('model', *[None] * (rank - 2), 'data') if is_by_rows else P('data', 'model')
def placed(path, x):
    return x.update(sharding=jax.NamedSharding(mesh, spec(jax.tree_util.keystr(path), x.ndim)))
mesh = shardbook.mesh(data=2, model=4, explicit=True)
tokens = jax.ShapeDtypeStruct((8, 128), 'int32')
params = jax.tree.map_with_path(placed, jax.eval_shape(Net().init, jax.random.key(0), tokens))
with jax.set_mesh(mesh):
    given = tokens.update(sharding=jax.NamedSharding(mesh, P('data')))
    report = shardbook.explain(step, params, given, trials=False)"""


def test_a_few_bytes_over_another_axis_do_not_hide_a_lost_split(bare_nb):
    bare_nb.run(LINEN)
    said = [x.message for x in bare_nb["report"].findings if x.code == "large-transfer"]
    assert any("x loses its split over data" in message for message in said)


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_spec_is_tried_in_place_of_the_jits_own(bare_nb, is_partial):
    bare_nb.run(
        "import functools\nmesh = jax.make_mesh((8,), ('d',), (jax.sharding.AxisType.Explicit,))",
        "def step(w, x):\n    return jnp.tanh(x @ w)",
        "w, x = np.ones((256, 256), 'float32'), np.ones((1024, 256), 'float32')",
        "whole = jax.NamedSharding(mesh, P())\nf = jax.jit(step, in_shardings=(whole, whole))",
    )
    call = "functools.partial(f, w), x" if is_partial else "f, w, x"
    (finding,) = bare_nb.run(f"shardbook.explain({call})").findings
    assert finding.fix.startswith("Place x so before the call, and in the jit's in_shardings")
    bare_nb.run(code_in(finding.fix), "f = jax.jit(step, in_shardings=(whole, x.sharding))")
    assert bare_nb.run(f"shardbook.explain({call})").findings == []
    assert bare_nb.run("f(w, x).addressable_shards[0].data.shape") == (1024 // 8, 256)
