"""Helpers that inspect charts, figures and HTML pages."""

import base64
from contextlib import suppress
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from dmql.errors import Error
from dmql.rendering.charts.spec import Dendrogram, TreeChart
from dmql.rendering.terminal.text_charts import render_chart

MARKUP_TEXT = '<script>$x^2$ & \\frac{ \x1b[31m"</svg>'


def build_chart(result, chart_type=None):
    return result._presentation.select_chart(chart_type).build_chart()


def can_be_drawn(result):
    """Check that every chart type either renders or raises `dmql.Error`."""
    for chart_type in (None, *result._presentation.charts.charts):
        with suppress(Error):
            chart = build_chart(result, chart_type)
            assert isinstance(chart, TreeChart | Dendrogram) or render_chart(chart, 80)
    return True


def list_rendered_texts(figure):
    """Return each visible text with its bounding box in pixels."""
    rendered, draw = {}, Text.draw

    def record_draw(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            rendered[id(text)] = (text.get_text(), Text.get_window_extent(text, renderer))

    Text.draw = record_draw
    try:
        FigureCanvasAgg(figure).draw()
    finally:
        Text.draw = draw
    return list(rendered.values())


def find_layout_errors(figure):
    """Return the clipped texts and the pairs of texts that overlap."""
    texts, page = list_rendered_texts(figure), figure.bbox.padded(1)
    clipped = [text for text, box in texts if not (page.contains(*box.min) and page.contains(*box.max))]
    pairs = [(a[0], b[0]) for a, b in combinations(texts, 2) if a[1].padded(-1.5).overlaps(b[1].padded(-1.5))]
    return clipped + pairs


def list_svg_texts(image):
    root = ElementTree.fromstring(image)
    assert not [element for element in root.iter() if element.tag.endswith("script")]
    return ["".join(element.itertext()) for element in root.iter() if element.tag.endswith("}text")]


class HtmlPage(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(markup)
        assert self._open == []

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := {"tag": tag, "text": "", **dict(attributes)})
        if tag not in ("img", "meta"):
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def list_texts(self, tag):
        return [element["text"] for element in self.elements if element["tag"] == tag]

    def list_image_texts(self):
        sources = (element["src"] for element in self.elements if element["tag"] == "img")
        return [
            list_svg_texts(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))) for source in sources
        ]
