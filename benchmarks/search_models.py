"""Programs to search, each written once: with no layout, and with any of a grid made by hand.

A hand-made layout maps the names of dimensions to mesh axes, as logical axis rules do. With no
rules, a program has bare shapes and no constraints.
"""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

BF16 = jnp.bfloat16


class Rules:
    def __init__(self, mesh=None, **axes):
        self.mesh, self._axes = mesh, axes

    def sharding(self, names, shape):
        """An axis goes to the first dimension that asks for it and that it divides."""
        used, spec = set(), []
        for name, size in zip(names.split(), shape):
            axes = []
            for axis in self._axes.get(name, "").split():
                ways = math.prod(self.mesh.shape[a] for a in (*axes, axis))
                if axis not in used and size % ways == 0:
                    axes.append(axis)
            used.update(axes)
            spec.append(tuple(axes) or None)
        return jax.NamedSharding(self.mesh, jax.P(*spec))

    def array(self, names, *shape, dtype="float32"):
        sharding = self.mesh and self.sharding(names, shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def pin(self, x, names):
        return lax.with_sharding_constraint(x, self.sharding(names, x.shape)) if self.mesh else x

    def jit(self, step, state, **options):
        """``state`` is what it returns. None leaves a result to the compiler."""
        same = jax.tree.map(lambda leaf: leaf.sharding, state) if self.mesh else None
        return jax.jit(step, out_shardings=same, **options)


def norm(x):
    x = x.astype("float32")
    return (x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(BF16)


def trained(rules, loss, params, data):
    optimizer = optax.adamw(1e-4)

    def step(params, opt_state, data):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, data), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    adam, *rest = jax.eval_shape(optimizer.init, params)
    state = adam._replace(mu=params, nu=params, count=rules.array("", dtype="int32")), *rest
    return rules.jit(step, (params, state), donate_argnums=(0, 1)), params, state, data


def attention(rules, w, h, width):
    q, k, v = (rules.pin(h @ w[name], "batch seq heads") for name in "qkv")
    q = q.reshape(*h.shape[:2], k.shape[-1] // width, -1, width)
    k, v = (x.reshape(*h.shape[:2], -1, width) for x in (k, v))
    scores = jnp.einsum("bsgeh,btgh->bgest", q, k) / width**0.5
    scores = jnp.where(jnp.tri(h.shape[1], dtype=bool), scores, -1e9)
    heads = jnp.einsum("bgest,btgh->bsgeh", jax.nn.softmax(scores), v).reshape(*h.shape[:2], -1)
    return rules.pin(rules.pin(heads, "batch seq heads") @ w["out"], "batch seq residual")


def dense(rules, w, h):
    gate, up = (rules.pin(h @ w[name], "batch seq mlp") for name in ("gate", "up"))
    return rules.pin((jax.nn.silu(gate) * up) @ w["down"], "batch seq residual")


def routed(rules, w, h):
    """Each token goes to one expert, which has room for twice its share of each sequence."""
    scores = jax.nn.softmax((h @ w["router"]).astype("float32"))
    experts = scores.shape[-1]
    chosen = jax.nn.one_hot(scores.argmax(-1), experts)
    slots = jax.nn.one_hot(chosen.cumsum(1) * chosen - 1, 2 * h.shape[1] // experts, dtype=BF16)
    inbox = rules.pin(jnp.einsum("bsec,bsd->ebcd", slots, h), "_ batch _ _")
    inbox = rules.pin(inbox, "experts batch _ _")
    hidden = rules.pin(jnp.einsum("ebcd,edf->ebcf", inbox, w["up"]), "experts batch _ mlp")
    answers = jnp.einsum("ebcf,efd->ebcd", jax.nn.gelu(hidden), w["down"])
    answers = rules.pin(rules.pin(answers, "experts batch _ _"), "_ batch _ _")
    weighted = slots * scores[..., None].astype(BF16)
    return rules.pin(jnp.einsum("bsec,ebcd->bsd", weighted, answers), "batch seq residual")


def decoder(rules, *, layers, embed, mlp, heads, batch, seq, vocab=128256, experts=0, scan=True):
    """A training step, with 8 key heads of 128 and every layer computed again."""
    stack = (layers,) if scan else ()

    def weight(names, *shape):
        return rules.array("_ " * len(stack) + names, *stack, *shape)

    wide = {"q": heads * 128, "k": 1024, "v": 1024}
    attn = {name: weight("embed heads", embed, size) for name, size in wide.items()}
    attn["out"] = weight("heads embed", wide["q"], embed)
    ffn = {name: weight("embed mlp", embed, mlp) for name in ("gate", "up")}
    ffn["down"] = weight("mlp embed", mlp, embed)
    if experts:
        ffn = {
            "router": weight("embed _", embed, experts),
            "up": weight("experts embed mlp", experts, embed, mlp),
            "down": weight("experts mlp embed", experts, mlp, embed),
        }
    block = {"attn": attn, "mlp": ffn}
    params = {
        "embed": rules.array("vocab embed", vocab, embed),
        "head": rules.array("embed vocab", embed, vocab),
        "layers": block if scan else [block] * layers,
    }

    @partial(jax.checkpoint, prevent_cse=not scan)
    def layer(x, w):
        w = jax.tree.map(lambda leaf: leaf.astype(BF16), w)
        x = x + attention(rules, w["attn"], norm(x), 128)
        return x + (routed if experts else dense)(rules, w["mlp"], norm(x)), None

    def loss(params, tokens):
        x = rules.pin(params["embed"].astype(BF16)[tokens], "batch seq residual")
        if scan:
            x, _ = lax.scan(layer, x, params["layers"])
        for w in () if scan else params["layers"]:
            x, _ = layer(x, w)
        logits = rules.pin(norm(x) @ params["head"].astype(BF16), "batch seq vocab")
        wanted = jax.nn.one_hot(jnp.roll(tokens, -1, 1), vocab)
        return -(jax.nn.log_softmax(logits.astype("float32")) * wanted).sum(-1).mean()

    return trained(rules, loss, params, rules.array("batch seq", batch, seq, dtype="int32"))


def decoding(rules, *, layers=80, embed=8192, mlp=28672, batch=32, seq=4096, vocab=128256):
    """One token for each sequence, with int8 weights and cache."""
    int8 = partial(rules.array, dtype="int8")
    block = {
        "q": int8("embed groups each _", embed, 8, 8, 128),
        "k": int8("embed groups _", embed, 8, 128),
        "v": int8("embed groups _", embed, 8, 128),
        "out": int8("groups each _ embed", 8, 8, 128, embed),
        "gate": int8("embed mlp", embed, mlp),
        "up": int8("embed mlp", embed, mlp),
        "down": int8("mlp embed", mlp, embed),
    }
    params = {
        "embed": int8("vocab embed", vocab, embed),
        "head": int8("embed vocab", embed, vocab),
        "layers": [block] * layers,
    }
    cache = [(int8("cached groups past _", batch, 8, seq, 128),) * 2] * layers

    def times(subscripts, x, quantized):
        return jnp.einsum(subscripts, x, quantized.astype(BF16)) / 127

    def stored(past, new, position):
        return lax.dynamic_update_index_in_dim(past, (new * 127).astype("int8"), position, 2)

    def step(params, cache, tokens, position):
        x, updated = rules.pin(params["embed"][tokens].astype(BF16), "batch residual"), []
        for w, (keys, values) in zip(params["layers"], cache):
            h = norm(x)
            keys = stored(keys, times("bd,dgh->bgh", h, w["k"]), position)
            values = stored(values, times("bd,dgh->bgh", h, w["v"]), position)
            updated.append((keys, values))
            q = rules.pin(times("bd,dgeh->bgeh", h, w["q"]), "batch groups each _")
            scores = rules.pin(times("bgeh,bgth->bget", q, keys), "cached groups each past")
            scores = jnp.where(jnp.arange(seq) <= position, scores, -jnp.inf)
            heads = times("bget,bgth->bgeh", jax.nn.softmax(scores), values)
            heads = rules.pin(heads, "batch groups each _")
            x = x + rules.pin(times("bgeh,gehd->bd", heads, w["out"]), "batch residual")
            h = norm(x)
            gate = rules.pin(times("bd,df->bf", h, w["gate"]), "batch mlp")
            hidden = jax.nn.silu(gate) * rules.pin(times("bd,df->bf", h, w["up"]), "batch mlp")
            x = x + rules.pin(times("bf,fd->bd", hidden, w["down"]), "batch residual")
        return times("bd,dv->bv", norm(x), params["head"]).argmax(-1), updated

    tokens, position = rules.array("batch", batch, dtype="int32"), rules.array("", dtype="int32")
    return rules.jit(step, (tokens, cache), donate_argnums=1), params, cache, tokens, position


def convolutional(rules, *, batch=16, side=512, widths=(64, 128, 256, 512, 1024)):
    """Residual stages on few large images, so that the batch alone is not enough."""

    def kernel(inputs, outputs, names):
        return rules.array(f"_ _ {names}", 3, 3, inputs, outputs)

    stages = [
        {
            "shrink": kernel(before, width, "_ embed"),
            "first": kernel(width, width, "embed mlp"),
            "second": kernel(width, width, "mlp embed"),
        }
        for before, width in itertools.pairwise((3, *widths))
    ]
    params = {"stages": stages, "head": rules.array("embed _", widths[-1], 1000)}

    def conv(x, w, channels, stride=1):
        numbers = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, w.astype(BF16), (stride,) * 2, "SAME", None, None, numbers)
        return rules.pin(y, f"batch rows columns {channels}")

    def loss(params, batch):
        x, labels = batch
        for w in params["stages"]:
            x = jax.nn.relu(conv(x, w["shrink"], "_", 2))
            x = x + conv(jax.nn.relu(conv(x, w["first"], "mlp")), w["second"], "_")
        logits = x.mean((1, 2)) @ params["head"]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 1000)).sum(-1).mean()

    images = rules.array("batch rows columns _", batch, side, side, 3, dtype=BF16)
    return trained(rules, loss, params, (images, rules.array("batch", batch, dtype="int32")))


def stencil(rules, *, side=2048, steps=10):
    def diffuse(u):
        def one(u, _):
            around = sum(jnp.roll(u, by, axis) for axis in range(3) for by in (1, -1))
            return u + 0.1 * (around - 6 * u), None

        return lax.scan(one, u, length=steps)[0]

    u = rules.array("i j k", side, side, side)
    return rules.jit(diffuse, u, donate_argnums=0), u


def splits(chips, *most):
    """Every mesh whose last axes are powers of two up to ``most``. The first takes the rest."""
    for sizes in itertools.product(*([2**n for n in range(m.bit_length())] for m in most)):
        if chips % math.prod(sizes) == 0:
            yield chips // math.prod(sizes), *sizes


TENSOR = {"heads": "b", "mlp": "b", "vocab": "b"}


def training_grid(chips):
    """Fully sharded data parallelism, with tensor or sequence parallelism on a second axis."""
    for sizes in splits(chips, 16):
        yield sizes, {"batch": "a", "embed": "a", **TENSOR}
        if sizes[1] > 1:
            yield sizes, {"batch": "a", "embed": "a", "residual": "b", **TENSOR}
            yield sizes, {"batch": "a", "embed": "a b", "seq": "b"}


def experts_grid(chips):
    for a, b, c in splits(chips, 16, 4):
        tensor = dict.fromkeys(TENSOR, "c")
        yield (a, b, c), {"batch": "a b", "experts": "b", "embed": "a b", **tensor}


def decoding_grid(chips):
    both = {"mlp": "a b", "vocab": "a b", "groups": "b"}
    for sizes in ((chips // 8, 8), (chips // 4, 4)):
        yield sizes, {**both, "each": "a"}
        yield sizes, {**both, "each": "a", "cached": "a"}
        yield (
            sizes,
            {"groups": "b", "mlp": "b", "vocab": "b", "embed": "a", "residual": "a", "cached": "a"},
        )
    yield (chips // 8, 8), {"groups": "b", "mlp": "b", "vocab": "b", "batch": "a", "cached": "a"}


def convolutional_grid(chips):
    for sizes in splits(chips, 8):
        if sizes[0] <= 16:
            for second in ({"rows": "b"}, {"mlp": "b"}):
                yield sizes, {"batch": "a", **second}
                yield sizes, {"batch": "a", "embed": "a", **second}


def stencil_grid(chips):
    for sizes in splits(chips, 8, 4):
        yield sizes, {"i": "a", "j": "b", "k": "c"}


SMALL = {"layers": 32, "embed": 4096, "mlp": 14336, "heads": 32}
LARGE = {"layers": 80, "embed": 8192, "mlp": 28672, "heads": 64}
EXPERTS = {"layers": 16, "embed": 2048, "mlp": 8192, "heads": 16, "experts": 16, "vocab": 32768}
CASES = {
    "8B training, v5e": (partial(decoder, **SMALL, batch=64, seq=2048), "v5e:8x8", training_grid),
    "8B training, H100": (partial(decoder, **SMALL, batch=64, seq=4096), "h100:64", training_grid),
    "70B training": (partial(decoder, **LARGE, batch=256, seq=2048), "v5p:4x8x8", training_grid),
    "70B decoding": (decoding, "v5e:4x4", decoding_grid),
    "experts": (partial(decoder, **EXPERTS, batch=64, seq=2048), "v5e:4x8", experts_grid),
    "convolutions": (convolutional, "v5e:8x8", convolutional_grid),
    "stencil": (stencil, "v5p:4x4x4", stencil_grid),
}
