"""``Picture``: one drawing, in any medium."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardbook.model.errors import ShardbookError
from shardbook.views.render.as_html import to_page
from shardbook.views.render.as_scene import to_scene
from shardbook.views.render.document import Document, to_text
from shardbook.views.render.svg import to_svg
from shardbook.views.widgets import output

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Picture:
    """Displays itself in a notebook, and prints as text. ``draw`` and ``compare`` return one.

    >>> shardbook.draw(x).save("x.png")
    """

    __module__ = "shardbook"
    _suffixes: tuple[str, ...] = (".png", ".svg", ".pdf", ".txt", ".html")

    def __init__(
        self, document: Document, live: Callable[[], Any] | None = None, keep: Any = None
    ) -> None:
        self._document, self._live = document, live
        # Widgets hold arrays weakly, so this keeps a temporary alive for its previews.
        self._keep = keep

    def _in_full(self) -> Document:
        return self._document

    def text(self, full: bool = False) -> str:
        """The picture as plain text. With ``full``, no row or name is cut."""
        return to_text(self._in_full(), full=True) if full else to_text(self._document)

    def svg(self) -> str:
        """The picture as an SVG document."""
        return to_svg(to_scene(self._document))

    def figure(self) -> Figure:
        """A matplotlib figure of the same scene as ``svg()``."""
        from shardbook.views.render.figure import to_figure

        return to_figure(to_scene(self._document))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file.

        Args:
            path: Its suffix chooses the format: ``.png``, ``.svg``, ``.pdf``, ``.txt`` or
                ``.html``, and for a report, ``.json``.
        """
        if not isinstance(path, str | os.PathLike):
            raise ShardbookError(
                f"save needs a file's name, not {path!r}.\nWrite save('picture.png')."
            )
        target = Path(path).expanduser()
        suffix = target.suffix.lower()
        if suffix not in self._suffixes:
            raise ShardbookError(
                f"Cannot save as {target.name!r}.\nEnd the name in {', '.join(self._suffixes)}."
            )
        if not target.parent.is_dir():
            raise ShardbookError(
                f"Cannot save {target.name}: there is no folder {target.parent}.\nMake it first."
            )
        if suffix in (".png", ".pdf"):
            self.figure().savefig(target, dpi="figure")
        else:
            target.write_text(self._as_text_file(suffix), encoding="utf-8")

    def _as_text_file(self, suffix: str) -> str:
        if suffix == ".html":
            return to_page(self._in_full(), "shardbook")
        return self.svg() if suffix == ".svg" else self.text() + "\n"

    def __repr__(self) -> str:
        return self.text()

    def _widget(self) -> Any:
        from shardbook.views.widgets.controls import unfolding

        return self._live() if self._live else unfolding(self._document)

    def _ipython_display_(self) -> None:
        output.publish(self._document, self.text(), self._widget)
