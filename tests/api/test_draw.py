import jax
import numpy as np
import pytest
from support import arange, put

import shardbook


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda m: put(np.float32(1), m), "replicated, 8 copies"),
        (lambda m: put(np.zeros((0, 4)), m, "x", "y"), "0 B per device"),
        (lambda m: jax.numpy.ones(3), "device 0 alone"),
        (lambda m: np.ones((2, 3)), "in host memory"),
        (lambda m: jax.ShapeDtypeStruct((2, 3), "int8"), "no sharding given"),
        (lambda m: put(jax.random.split(jax.random.key(0), 8), m, "x"), "key<fry>[8]"),
        (
            lambda m: {"w": put(arange(8, 4), m, "x"), "b": [np.ones(2)], "s": "text"},
            "2 arrays: 144 B in all",
        ),
        (lambda m: [put(arange(8), m, "x")] * 100, "× 100"),
        (lambda m: {}, "no arrays"),
    ],
)
def test_every_kind_of_array(mesh, make, said):
    picture = shardbook.draw(make(mesh))
    assert said in picture.text() and said in picture.svg().replace("&lt;", "<").replace(
        "&gt;", ">"
    )


def test_drawing_reads_no_data(mesh):
    x = put(arange(8, 4), mesh, "x")
    x.delete()
    assert "P('x', None)" in shardbook.draw(x).text()
