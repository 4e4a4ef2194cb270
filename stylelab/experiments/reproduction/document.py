"""The blocks of a report, each as self-contained HTML and as Markdown. All text is escaped."""

import base64
import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from stylelab.utils.markdown import escape_markdown

# Every rule is scoped, so that the page can be displayed inside a notebook.
STYLESHEET = """
.stylelab-report { max-width: 68em; margin: auto; padding: 1em; font: 15px/1.5 system-ui, sans-serif;
  color: #1a1a1a; background: white; overflow-wrap: break-word; }
.stylelab-report h2 { margin-top: 2em; border-bottom: 1px solid #bbb; }
.stylelab-report h3 { margin-top: 1.8em; }
.stylelab-report img { max-width: 100%; }
.stylelab-report .table { overflow-x: auto; }
.stylelab-report table { border-collapse: collapse; margin: 0.8em 0; }
.stylelab-report th, .stylelab-report td { padding: 0.25em 0.7em; text-align: left; border-bottom: 1px solid #ddd; }
.stylelab-report td:not(:has(a)) { white-space: nowrap; }
"""


class Block(NamedTuple):
    """A part of a document, and the files that its Markdown refers to, by path relative to the document."""

    html: str
    markdown: str
    files: Mapping[str, bytes] = {}


def create_heading(level: int, text: str, anchor: str = "") -> Block:
    """Return a heading of level 1 to 3, which `create_link` may target by `anchor`."""
    id_attribute = f' id="{html.escape(anchor)}"' if anchor else ""
    return Block(f"<h{level}{id_attribute}>{html.escape(text)}</h{level}>", f"{'#' * level} {escape_markdown(text)}")


def create_paragraph(text: str, label: str = "") -> Block:
    """Return `text`, after an optional bold label."""
    prefix = Block(f"<b>{html.escape(label)}</b> ", f"**{escape_markdown(label)}** ") if label else Block("", "")
    return Block(f"<p>{prefix.html}{html.escape(text)}</p>", prefix.markdown + escape_markdown(text))


def create_link(text: str, anchor: str) -> Block:
    """Return a table cell that links to a heading. Markdown viewers disagree on anchors, so it is plain text there."""
    return Block(f'<a href="#{html.escape(anchor)}">{html.escape(text)}</a>', escape_markdown(text))


def create_table(header: Sequence[str], rows: Sequence[Sequence[str | Block]]) -> Block:
    """Return rows of text or links, under a header."""
    cells = [
        [cell if isinstance(cell, Block) else Block(html.escape(cell), escape_markdown(cell)) for cell in row]
        for row in rows
    ]
    html_rows = ["".join(f"<th>{html.escape(label)}</th>" for label in header)]
    html_rows += ["".join(f"<td>{cell.html}</td>" for cell in row) for row in cells]
    markdown_rows = [[cell.markdown for cell in row] for row in cells]
    return Block(
        '<div class="table"><table>\n' + "".join(f"<tr>{row}</tr>\n" for row in html_rows) + "</table></div>",
        tabulate(markdown_rows, list(map(escape_markdown, header)), "pipe", disable_numparse=True),
    )


def create_image(path: str, data: bytes, description: str) -> Block:
    """Return a PNG or JPEG file. HTML embeds `data`, and Markdown refers to `path`."""
    source = f"data:image/{'png' if path.endswith('.png') else 'jpeg'};base64,{base64.b64encode(data).decode()}"
    return Block(
        f'<p><img src="{source}" alt="{html.escape(description)}"></p>',
        f"![{escape_markdown(description)}]({path})",
        {path: data},
    )


def render_html(title: str, blocks: Sequence[Block]) -> str:
    """Return an HTML page that needs no other file."""
    body = "\n".join(block.html for block in [create_heading(1, title), *blocks])
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>{STYLESHEET}</style>\n"
        f'<div class="stylelab-report">\n{body}\n</div>\n</html>\n'
    )


def render_markdown(title: str, blocks: Sequence[Block]) -> str:
    """Return a Markdown page. The caller must write each block's files."""
    return "\n\n".join(block.markdown for block in [create_heading(1, title), *blocks]) + "\n"
