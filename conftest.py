import os

# Before anything can load libtpu, which would otherwise ask a cloud metadata server.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def pytest_collectstart(collector):
    """Makes nbval compare each picture's text, and not its image."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml", "application/javascript")
