"""Precision-recall curves and the confusion matrix, as PNG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from ..core.types import Array
from ..visualization.fonts import find_font
from .metrics import Metrics
from .text_tables import truncate_middle

MAX_LEGEND_CLASSES, MAX_MATRIX_CLASSES = 10, 80
MAX_NAME_WIDTH, MAX_TITLE_WIDTH = 30, 60  # in characters; longer text leaves no room for the axes
MAX_MATRIX_TITLE_WIDTH = 40


def plot_precision_recall(metrics: Metrics, title: str) -> bytes:
    figure = Figure((8, 5.5), layout="constrained")
    axes, recall = figure.subplots(), np.linspace(0, 1, 101)
    handles, labels = [], []
    for rank, class_metrics in enumerate(sorted(metrics.per_class, key=lambda entry: -entry.label_count)):
        is_in_legend = rank < MAX_LEGEND_CLASSES
        line = axes.plot(
            recall,
            class_metrics.precision,
            color=None if is_in_legend else "0.88",
            linewidth=1,
            zorder=2 if is_in_legend else 1,
        )
        if is_in_legend:
            handles += line
            labels.append(f"{truncate_middle(class_metrics.name, MAX_NAME_WIDTH)} {class_metrics.ap50:.1f}")
    handles += axes.plot(
        recall,
        np.mean([class_entry.precision for class_entry in metrics.per_class], axis=0),
        color="black",
        linewidth=3,
    )
    labels.append(f"all classes {metrics.average_precisions['AP50']:.1f}")
    for text in figure.legend(handles, labels, loc="outside right upper", title="AP50").get_texts():
        _set_plain_text(text)
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    _set_plain_text(axes.set_title(truncate_middle(title, MAX_TITLE_WIDTH)))
    return _figure_to_png(figure)


def plot_confusion_matrix(counts: Array, names: Sequence[str], confidence: float, title: str) -> bytes:
    class_totals = (counts.sum(0) + counts.sum(1))[:-1]
    displayed_classes = [
        *sorted(class_id for class_id in np.argsort(-class_totals)[:MAX_MATRIX_CLASSES] if class_totals[class_id]),
        len(names),
    ]
    matrix = counts[np.ix_(displayed_classes, displayed_classes)]
    # `truncate_middle` also escapes control characters.
    labels = [*(truncate_middle(names[class_id], MAX_NAME_WIDTH) for class_id in displayed_classes[:-1]), "(none)"]
    side = 4 + 0.17 * len(displayed_classes)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    figure.colorbar(axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1), shrink=0.6, label="fraction of the row")
    font_size = 6 if len(displayed_classes) > 20 else 9
    for row, column in np.argwhere(matrix):
        color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", color=color, fontsize=font_size)
    axes.set_xticks(range(len(displayed_classes)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(displayed_classes)), labels, fontsize=8)
    for text in (*axes.get_xticklabels(), *axes.get_yticklabels()):
        _set_plain_text(text)
    axes.set(xlabel="detected as", ylabel="labeled as")
    _set_plain_text(axes.set_title(f"{truncate_middle(title, MAX_MATRIX_TITLE_WIDTH)}\nat confidence {confidence:.2f}"))
    return _figure_to_png(figure)


def _set_plain_text(text: Any) -> None:
    """Disable math parsing for `text`, and select a font that has its glyphs."""
    text.set(parse_math=False)
    if not text.get_text().isascii() and (font := find_font(text.get_text(), None)):
        text.set_fontproperties(FontProperties(fname=font, size=text.get_fontsize()))


def _figure_to_png(figure: Figure) -> bytes:
    data = io.BytesIO()
    with warnings.catch_warnings():  # matplotlib quotes each character that no font has, and draws a box for it
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(data, format="png", dpi=120)
    return data.getvalue()
