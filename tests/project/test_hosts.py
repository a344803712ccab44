"""Two real processes, joined by jax.distributed on loopback."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.slow
WORKER = """
jax.config.update('jax_platforms', 'cpu')
jax.config.update('jax_num_cpu_devices', 2)
jax.distributed.initialize('127.0.0.1:{port}', 2, {rank}, coordinator_bind_address='127.0.0.1:{port}')
from support import Notebook, controls, html_of
nb = Notebook()
ids = [device.id for device in jax.devices()]
assert len(ids) == 4 and ids != [0, 1, 2, 3]
nb.run('%mesh x=4', 'a = np.arange(16.0).reshape(8, 2)')
report = nb.report('%%shard_jit a[x] -> c[x] total\\nc = a + 1\\ntotal = a.sum()')
assert nb['total'] == 120 and report.collectives[0].groups == [ids] and f'{{ids[2]}} p1' in report.text()

if {rank} == 0:  # Alone, while the other process moves on.
    nb.run('shardbook.show(c);')
    assert '2 processes' in nb.pictures[0] and '<svg' in shardbook.draw(nb['c']).svg()
    (device,) = controls(nb.widget, 'Device')
    device.value = 2
    assert '5 6' in html_of(nb.widget)
    device.value = 4
    assert 'another process' in html_of(nb.widget)
    assert 'all-gather' in shardbook.draw(nb['c'], to=P()).text()

report = nb.report('''%%shard_map a[x] -> inbox[x]
sizes = 2 * (jnp.arange(4) == (lax.axis_index('x') + 1) % 4)
inbox = lax.ragged_all_to_all(shardbook.show(a, 'mine'), jnp.zeros_like(a), *shardbook.ragged_offsets(sizes, 'x'), axis_name='x')''')
assert [(t['src'], t['dst']) for t in report.exchanges[0].transfers] == list(zip(ids, ids[1:] + ids[:1]))
assert nb.pictures[0].count('process {rank}') == 2 and not report.findings
for shard in nb['inbox'].addressable_shards:
    assert (shard.data == np.roll(nb['a'], 2, 0)[shard.index]).all()
assert shardbook.explain(jnp.sum, nb['c']).collectives[0].axes == ['x']
try:
    shardbook.mesh(x=8)
except shardbook.ShardbookError as error:
    print(error)
"""


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        said = list(
            pool.map(
                lambda rank: run_python(WORKER.format(port=port, rank=rank), timeout=90), (0, 1)
            )
        )
    assert all("jax.distributed is running" in text for text in said)


def test_the_documented_way_to_drive_them_from_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "hosts.md").read_text(), re.DOTALL)
    cells.append("cluster.stop_cluster_sync()")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=90)
    said = notebook.cells[-2].outputs[-1].data["text/plain"]
    assert "2 processes" in said and "all-reduce over x" in said
