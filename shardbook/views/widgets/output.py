"""Puts a picture in a cell's output, so that it shows exactly once, live or not.

There are three outputs: the widget, and the still twice, as no one kind shows everywhere.

1. The widget. With the still in its bundle, it would reopen as "model not found".
2. For trusted notebooks and exports, the SVG. Untrusted ones drop it.
3. For an untrusted notebook, an ``<img>``; also the real text. Exports would print that HTML as
   markup, but they and trusted notebooks prefer its script, which only hides a dead widget.

The live widget's style hides both stills.
"""

from __future__ import annotations

import base64
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from shardbook.model.observations import Observation
from shardbook.views.render.as_html import stylesheet
from shardbook.views.render.as_scene import to_scene
from shardbook.views.render.document import Document, contained, to_text
from shardbook.views.render.svg import escape, to_svg

MOST_LIVE = 48
"""Older widgets are closed, and their stills appear in their place."""
_HIDE_DEAD_WIDGET = (
    "if (typeof element == 'object') element.innerHTML = '<i class=sb-still></i><style>"
    ".jp-OutputArea-child:has(i.sb-still),.jp-OutputArea-child:not(:has(.sb-live))"
    ":has(+*+.jp-OutputArea-child i.sb-still){display:none}</style>'"
)
# Jupyter takes a control's keys for its own shortcuts: arrows leave the cell, and x cuts it. Only
# an attribute prevents that, and ipywidgets cannot set one. Shift+Enter and Ctrl+S stay Jupyter's.
_KEEP_CONTROL_KEYS = (
    "window.shardbookKeys ??= e => {"
    "const forJupyter = e.ctrlKey || e.metaKey || e.altKey || /^(Escape|Enter)/.test(e.key);"
    "if (e.target.matches?.('.sb-live :is(select, .widget-slider *)'))"
    "e.target.toggleAttribute('data-lm-suppress-shortcuts', !forJupyter) };"
    "window.addEventListener('keydown', window.shardbookKeys, true)"
)
# An HTML widget cannot tell the kernel of a click, so the click is typed into a hidden field.
_PASS_ON_PICKS = (
    "window.shardbookPicks ??= e => {"
    "const link = e.target.closest?.('.sb-live [data-pick]'); if (!link) return;"
    "e.preventDefault(); e.stopPropagation();"
    "const field = link.closest('.sb-picks')?.querySelector('.sb-picked input');"
    "if (!field) return;"
    "field.value = field.value == link.dataset.pick ? '' : link.dataset.pick;"
    "field.dispatchEvent(new Event('input', {bubbles: true})) };"
    "window.addEventListener('click', window.shardbookPicks, true)"
)
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_SECONDS_BEFORE_PROGRESS = 1.5
_live: deque[tuple[Any, Any]] = deque()


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def is_notebook() -> bool:
    return shell() is not None and not type(shell()).__name__.startswith("Terminal")


@cache
def _stylesheet() -> str:
    return Path(__file__).with_name("style.css").read_text(encoding="utf-8") + stylesheet()


def _this_run() -> tuple[str | None, str | None]:
    """The id of the cell, and of this execution of it, where the front end sends them."""
    request = getattr(shell(), "parent_header", None) or {}
    metadata = request.get("metadata", {})
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell, request.get("header", {}).get("msg_id")


def _retire(controls: Any) -> None:
    cell, execution = _this_run()
    for entry in list(_live):
        (old_cell, old_execution), widget = entry
        if len(_live) >= MOST_LIVE or (cell and cell == old_cell and execution != old_execution):
            _live.remove(entry)
            controls.close(widget)


def publish(still: Document, text: str, live: Callable[[], Any]) -> None:
    if not is_notebook():
        print(text, flush=True)
        return
    import ipywidgets
    from IPython.display import display

    from shardbook.views.widgets import controls

    _retire(controls)
    tag = f"sb-{uuid.uuid4().hex[:10]}"
    style = ipywidgets.HTML(
        f'<style onload="{escape(_KEEP_CONTROL_KEYS)};{escape(_PASS_ON_PICKS)}">'
        f"{_stylesheet()}.{tag}{{display:none}}</style>",
        layout={"display": "none"},
    )
    shown = contained(
        "its controls",
        live,
        lambda apology: controls.page([*still, apology]),
    )
    widget = controls.column(style, shown).add_class("sb-live")
    _live.append((_this_run(), widget))
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_WIDGET_VIEW: view, "text/plain": ""}, raw=True)
    svg = to_svg(to_scene(still), "still", f"{tag} {tag}-svg")
    display({"image/svg+xml": svg, "text/plain": ""}, raw=True)
    # A front end that prefers HTML to scripts shows the image, and so must hide the SVG.
    html = (
        f'<div class="sb-still {tag}"><style>.{tag}-svg{{display:none}}</style>'
        f'<img alt="{escape(text[:300])}" style="max-width:100%" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"></div>'
    )
    display(
        {"application/javascript": _HIDE_DEAD_WIDGET, "text/html": html, "text/plain": text},
        raw=True,
    )


def warn(paragraphs: Document) -> None:
    if paragraphs:
        print(to_text(paragraphs), file=sys.stderr, flush=True)


def warn_of(missing: Iterable[Observation]) -> None:
    for omission in missing:
        print(omission, file=sys.stderr, flush=True)


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Counts the seconds of slow work on one line, which it then wipes. Only for a person.

    Gives a function that changes the text.
    """
    watched = _this_run()[0] is not None or (sys.stdout.isatty() and not is_notebook())
    done = threading.Event()
    written: list[str] = []

    def tick(stream: Any, start: float) -> None:
        while not done.wait(1.0 if written else _SECONDS_BEFORE_PROGRESS):
            line = f"\r{text}… {time.monotonic() - start:.0f} s"
            written.append(line.ljust(len(written[-1]) if written else 0))
            print(written[-1], end="", file=stream, flush=True)

    def tell(new: str) -> None:
        nonlocal text
        text = new

    ticker = threading.Thread(target=tick, args=(sys.stdout, time.monotonic()), daemon=True)
    if watched:
        ticker.start()
    try:
        yield tell
    finally:
        done.set()
        if watched:
            ticker.join()
        if written:
            print("\r" + " " * len(written[-1]) + "\r", end="", flush=True)
