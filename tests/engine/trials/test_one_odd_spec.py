"""A model with one wrong spec gets one warning, whose fix gives the right model's figures."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import code_in, codes, loud, sent, shaped

import shardbook
from shardbook.model.observations import FullCopyWarning

D, M = "data", "model"


def pin(x, *spec):
    return lax.with_sharding_constraint(x, jax.P(*spec))


def mlp(p, x):
    return jax.nn.gelu(x @ p["up"]) @ p["down"]


def attention(p, x):
    q, k, v = (jnp.einsum("btd,dhk->bthk", x, p[name]) for name in "qkv")
    return x + jnp.einsum("bthk,hkd->btd", jax.nn.dot_product_attention(q, k, v), p["o"])


def thrice(layer):
    return lambda p, x: layer(p, layer(p, layer(p, x)))


def constrained(p, x):
    return pin(x + mlp(p, x), D)


def pooled(p, x):
    return (x + mlp(p, x)).mean(1)


def adapted(p, x):
    h = jax.nn.gelu(x @ p["up"])
    return pin(x + h @ p["down"] + h @ p["a"] @ p["b"], D)


def microbatches(p, x):
    return lax.map(
        lambda rows: pin(rows + pin(jnp.tanh(rows @ p["up"]), D, None, M) @ p["down"], D), x
    )


def two_towers(p, x):
    other = pooled(p, p["text"])
    return pin(pooled(p, x) @ other.T, D)


def ensemble(p, x):
    member = jax.vmap(lambda up, down: jnp.tanh(jnp.tanh(x @ up) @ down).sum(-1))
    return member(p["up"], p["down"]) - member(p["old up"], p["old down"]).min(0)


def tied(p, tokens):
    h = p["table"].at[tokens].get(out_sharding=jax.P(D))
    h += jnp.matmul(jnp.tanh(h @ p["up"]), p["down"], out_sharding=jax.P(D))
    logits = jnp.einsum("btd,vd->btv", h, p["table"], out_sharding=jax.P(D, None, M))
    return jax.nn.logsumexp(logits, -1)


def decode(p, x):
    new = {}
    for name in ("first", "second"):
        row = jnp.einsum("bd,dhk->bhk", x, p["k"])
        new[name] = lax.dynamic_update_slice_in_dim(p[name], row[:, None], 3, 1)
        scores = jnp.einsum("bhk,bshk->bhs", row, new[name])
        x += jnp.einsum("bhs,bshk,hkd->bd", scores, new[name], p["o"])
    return x, p | new


X = (16, 128, 256), D
MLP = {"up": ((256, 1024), None, M), "down": ((1024, 256), M)}
FSDP = {"up": ((256, 1024), D, M), "down": ((1024, 256), M, D)}
HEADS = {**dict.fromkeys("qkv", ((256, 8, 32), None, M)), "o": ((8, 32, 256), M)}
BOTH = {**dict.fromkeys("qkv", ((256, 8, 32), D, M)), "o": ((8, 32, 256), M, None, D)}
ADAPTER = MLP | {"a": ((1024, 16), M), "b": ((16, 256),)}
TABLE = MLP | {"table": ((4096, 256), M)}
CACHES = dict.fromkeys(("first", "second"), ((32, 512, 8, 32), D, None, M))
CACHES |= {"k": HEADS["k"], "o": HEADS["o"]}
STACKS = {"up": ((8, 256, 1024), M), "down": ((8, 1024, 1024), M)}
STACKS |= {f"old {name}": given for name, given in STACKS.items()}
# The model, its weights and its input; the wrong specs; the finding's code, and what it says.
MISTAKES = {
    "values by rows": (thrice(attention), HEADS, X, {"v": (M,)}, "conflicting-specs", "both multiply the same array"),
    "queries' axes swapped": (thrice(attention), BOTH, X, {"q": (M, D)}, "conflicting-specs", "p['q'] comes in as P('model', 'data', None)"),
    "an adapter by its rank": (adapted, ADAPTER, X, {"a": (None, M)}, "large-transfer", "p['a']"),
    "microbatches on the other axis": (microbatches, FSDP, ((2, 16, 128, 256), None, D), {"x": (None, M)}, "conflicting-specs", "x comes in as P(None, 'model', None, None)"),
    "microbatches by their width": (microbatches, FSDP, ((2, 16, 128, 256), None, D), {"x": (None, None, None, D)}, "conflicting-specs", "x comes in as"),
    "an input against one constraint": (constrained, FSDP, X, {"x": (M,)}, "conflicting-specs", "x comes in as P('model', None, None)"),
    "an input on the weights' axis": (mlp, MLP, X, {"x": (M,)}, "repeated-work", "x was never split over data"),
    "one tower's input": (two_towers, MLP | {"text": ((16, 32, 256), D)}, X, {"x": (M,)}, "conflicting-specs", "x comes in as P('model', None, None)"),
    "a typed table by its width": (tied, TABLE, ((16, 128), D), {"table": (None, M)}, "repeated-work", "model splits dimension 1 of p['table']"),
    "a stack inside its matrices": (ensemble, STACKS, ((2048, 256), D), dict.fromkeys(("down", "old down"), (None, M)), "large-transfer", "down']"),
    "every layer's cache": (decode, CACHES, ((32, 256), D), dict.fromkeys(("first", "second"), (M, None, D)), "repeated-work", "writes into p['first']"),
}  # fmt: skip


def arguments(mesh, model, weights, batch, wrong):
    def leaf(name, shape, *spec):
        dtype = "int32" if (model, name) == (tied, "x") else "float32"
        return shaped(mesh, shape, *wrong.get(name, spec), dtype=dtype)

    return {name: leaf(name, *given) for name, given in weights.items()}, leaf("x", *batch)


def planned(mesh, model, p, x, **options):
    def step(p, x):
        return jax.grad(lambda p: jnp.square(model(p, x)).mean())(p)

    with jax.set_mesh(mesh):
        return shardbook.explain(model if model is decode else step, p, x, **options)


@pytest.mark.parametrize("name", MISTAKES)
def test_the_fix_is_the_right_spec(name):
    model, weights, batch, wrong, code, said = MISTAKES[name]
    mesh = shardbook.mesh(data=2, model=4, explicit=model is tied)
    right = planned(mesh, model, *arguments(mesh, model, weights, batch, {}), trials=False)
    assert not loud(right)
    p, x = arguments(mesh, model, weights, batch, wrong)
    (finding,) = loud(planned(mesh, model, p, x))
    assert finding.code == code and said in finding.message
    exec(code_in(finding.fix), scope := {"jax": jax, "mesh": mesh, "p": p, "x": x})
    fixed, meant = (scope["p"], scope["x"]), arguments(mesh, model, weights, batch, {})
    for new, old in zip(*map(jax.tree.leaves, (fixed, meant)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert finding.tried["bytes_sent"][1] == sent(right)


def test_a_table_that_lacks_the_axis_of_its_logits():
    mesh = shardbook.mesh(data=4, model=2, explicit=True)
    weights = {"up": ((256, 4096), D, M), "down": ((4096, 256), M, D), "table": ((4096, 256), M, D)}
    p, x = arguments(mesh, tied, weights, ((64, 128), D), {"table": (None, D)})
    (finding,) = loud(planned(mesh, tied, p, x))
    assert finding.code == "replicated" and "p['table'] is copied along model" in finding.message
    assert "jax.P('model', 'data')" in finding.fix


def test_a_constraint_that_rightly_undoes_a_weights_split():
    def layer(p, x):
        x = pin(attention(p, x), D)
        return x + pin((jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"], D)

    mesh, weights = shardbook.mesh(data=4, model=2), MLP | HEADS | {"gate": MLP["up"]}
    p, x = arguments(mesh, layer, weights, ((64, 128, 256), D), {"down": (None, M)})
    with jax.set_mesh(mesh):
        (finding,) = loud(shardbook.explain(thrice(layer), p, x))
    assert "p['down'] has model on the wrong dimension" in finding.message
    assert "jax.P('model', None)" in finding.fix and "constraint" not in finding.fix


def stack(p, x):
    for layer in p:
        x = constrained(layer, x)
    return x


@pytest.mark.parametrize("wrong", [{"down": (D, M)}, {"up": (M, D)}])
def test_a_fix_covers_every_layer(wrong):
    def step(p, x):
        """A frozen copy reads the same input."""
        return jax.grad(lambda w: jnp.square(stack(w, x) - stack(p["frozen"], x)).mean())(
            p["tuned"]
        )

    def layers(wrong):
        return [arguments(mesh, stack, FSDP, X, wrong)[0] for _ in range(2)]

    mesh = shardbook.mesh(data=2, model=4)
    p, x = (
        {"tuned": layers(wrong), "frozen": layers({})},
        shaped(mesh, (16, 256, 256), D, dtype="f4"),
    )
    with jax.set_mesh(mesh):
        (finding,) = loud(shardbook.explain(step, p, x))
    exec(code_in(finding.fix), {"jax": jax, "mesh": mesh, "p": p})
    assert p["tuned"] == p["frozen"]


def test_constraints_are_not_bent_to_suit_a_swapped_table():
    def layer(p, x):
        x = lax.with_sharding_constraint(attention(p, x), jax.P(D))
        return lax.with_sharding_constraint(x + mlp(p, x), jax.P(D))

    def model(p, tokens):
        return jax.nn.logsumexp(thrice(layer)(p, p["table"][tokens]) @ p["table"].T, -1)

    mesh = shardbook.mesh(data=2, model=4)
    p, _ = arguments(mesh, model, FSDP | BOTH | {"table": ((4096, 256), D, M)}, X, {})
    (finding,) = loud(planned(mesh, model, p, shaped(mesh, (32, 128), D, dtype="int32")))
    assert "jax.P('model', 'data')" in finding.fix and "constraint" not in finding.fix


def test_a_clean_recurrence_that_gathers_its_state_costs_no_trial():
    def model(p, x):
        def cell(h, _):
            gates = jnp.einsum("bd,dgh->gbh", h, p["w"])
            return jax.nn.sigmoid(gates[0]) * h + jnp.tanh(gates[1]), None

        return lax.scan(cell, x, length=8)[0]

    mesh = shardbook.mesh(data=2, model=4)
    given = arguments(mesh, model, {"w": ((512, 2, 512), None, None, M)}, ((512, 512), D, M), {})
    assert "large-transfer" not in codes(planned(mesh, model, *given, trials=False))


def zero_step(state_spec, returned_spec):
    """Of two layers whose moments are split over the batch's axis too."""

    def step(p, m, v, x):
        grads = jax.grad(lambda p: jnp.square(stack(p, x)).mean())(p)
        m, v = jax.tree.map(jnp.add, m, grads), jax.tree.map(lambda v, g: v + g * g, v, grads)
        return jax.tree.map(lambda p, m, v: p - m * lax.rsqrt(v), p, m, v), m, v

    def layers(weights, up):
        return [arguments(mesh, stack, weights, X, {"up": up})[0] for _ in range(2)]

    mesh = shardbook.mesh(data=2, model=4)
    p, state = layers(MLP, (None, M)), layers(FSDP, state_spec)
    ends = jax.tree.map(lambda x: x.sharding, (layers(MLP, returned_spec), state, state))
    jitted = jax.jit(step, out_shardings=ends, donate_argnums=(0, 1, 2))
    with jax.set_mesh(mesh):
        return shardbook.explain(jitted, p, state, state, shaped(mesh, (4, 64, 256), D, dtype="f4"))


def test_moments_that_have_only_the_axis_of_zero():
    right = zero_step((D, M), (None, M))
    (finding,) = loud(zero_step((D,), (None, M)))
    assert not loud(right) and "Its weight, p[0]['up'], is P(None, 'model')" in finding.message
    assert finding.tried["bytes_sent"][1] == sent(right)


def test_a_weight_that_is_asked_to_come_back_otherwise():
    report = zero_step((D, M), (M, None))
    if not report._record.observed(FullCopyWarning):
        pytest.skip("This XLA reshards it without a warning.")
    (finding,) = loud(report)
    assert "Place" not in finding.fix and "jax.P(None, 'model')" in finding.fix
    assert finding.tried["bytes_sent"][1] == sent(zero_step((D, M), (None, M)))


def test_an_adapter_may_be_split_otherwise_than_the_weight_beside_it():
    def model(p, x):
        return jax.nn.gelu(x @ p["up"] + x @ p["a"] @ p["b"]) @ p["down"]

    mesh = shardbook.mesh(data=2, model=4)
    weights = MLP | {"a": ((256, 16), M), "b": ((16, 1024), None, M)}
    report = planned(mesh, model, *arguments(mesh, model, weights, X, {}), trials=False)
    assert not any("the same array" in finding.message for finding in report.findings)
