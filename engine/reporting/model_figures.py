"""Figures of an inspection: accuracy by class, the confusion matrix, t-SNE and Grad-CAM."""

import textwrap

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix, recall_score

from fastecb.engine.reporting.drawing import BLUE, GREY, ORANGE, Picture, picture
from fastecb.engine.reporting.inspection import AFTER, BEFORE, EMBEDDED_IMAGES, Inspection, sample_rows
from fastecb.engine.text_formats import printable

LONGEST_LABEL, PER_ROW = 28, 8
# With more classes, their names would be too small to read.
MOST_NAMED = 130


def model_pictures(found: Inspection) -> list[Picture]:
    pictures = []
    if found.target_labels is not None:
        pictures += [_by_class(found, found.target_labels), _confusion(found, found.target_labels)]
        pictures += [_mistakes(found, found.target_labels)] if found.mistakes else []
    pictures.append(_embedding(found))
    if found.stages[AFTER].heat.size:
        pictures.append(_grad_cam(found))
    return pictures


def _names(found: Inspection) -> np.ndarray:
    names = map(printable, found.answers)
    return np.array([n if len(n) <= LONGEST_LABEL else n[: LONGEST_LABEL - 1] + "…" for n in names])


def _font_size(count: int) -> float:
    return min(9, 620 / count)


def _by_class(found: Inspection, labels: np.ndarray) -> Picture:
    present = np.unique(labels)
    accuracy = {
        name: 100 * recall_score(labels, stage.target.predicted, labels=present, average=None)
        for name, stage in found.stages.items()
    }
    order, places = np.argsort(accuracy[AFTER], kind="stable"), np.arange(len(present))
    figure = Figure((11, 3.8))
    axes = figure.subplots()
    overall = {
        name: f"{name}: {np.mean(s.target.predicted == labels):.1%}" for name, s in found.stages.items()
    }
    axes.bar(places, accuracy[AFTER][order], color=BLUE, label=overall[AFTER])
    if BEFORE in accuracy:
        axes.plot(
            places, accuracy[BEFORE][order], "o", color=ORANGE, ms=4, label=overall[BEFORE], clip_on=False
        )
    if len(present) <= MOST_NAMED:
        axes.set_xticks(places, _names(found)[present][order], rotation=90, fontsize=_font_size(len(present)))
    axes.set(ylabel="Accuracy, %", ylim=(0, 100), xlim=(-0.7, len(present) - 0.3))
    figure.legend(loc="outside upper center", ncols=2)
    caption = f"Accuracy by class on the {len(labels)} labelled images, computed again in float32."
    return picture(figure, "classes", caption)


def _confusion(found: Inspection, labels: np.ndarray) -> Picture:
    count = len(found.answers)
    predicted = found.stages[AFTER].target.predicted
    shares = 100 * confusion_matrix(labels, predicted, labels=range(count), normalize="true")
    side = float(np.clip(2.5 + 0.16 * count, 4, 11))
    figure = Figure((side + 0.8, side))
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    figure.colorbar(image, shrink=0.6, label="% of the true class")
    if count <= MOST_NAMED:
        axes.set_xticks(range(count), _names(found), rotation=90, fontsize=_font_size(count))
        axes.set_yticks(range(count), _names(found), fontsize=_font_size(count))
    axes.set(xlabel="Predicted", ylabel="True")
    return picture(figure, "confusion", "Confusion matrix of the selected CNN.")


def _mistakes(found: Inspection, labels: np.ndarray) -> Picture:
    names, outputs = _names(found), found.stages[AFTER].target
    columns = min(PER_ROW, len(found.mistakes))
    rows = -(-len(found.mistakes) // columns)
    figure = Figure((1.4 * columns, 1.9 * rows))
    for place, (row, crop) in enumerate(found.mistakes, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.imshow(crop)
        axes.set_axis_off()
        lines = (f"is {names[labels[row]]}", f"taken for {names[outputs.predicted[row]]}")
        axes.set_title("\n".join(textwrap.fill(line, 22) for line in lines), fontsize=7)
    return picture(
        figure, "mistakes", "The worst mistakes: the costliest and surest first. Some may be wrong labels."
    )


def _embedding(found: Inspection) -> Picture:
    figure = Figure((4.6 * len(found.stages), 4.4))
    panels = figure.subplots(1, len(found.stages), squeeze=False)[0]
    for axes, (name, stage) in zip(panels, found.stages.items(), strict=True):
        source, target = stage.source.features, stage.target.features
        target = target[sample_rows(len(target), EMBEDDED_IMAGES)]
        features = np.concatenate([source, target])
        # Not the default PCA start, which divides by zero where a collapsed model gives one feature for all.
        tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), init="random", random_state=0)
        points = tsne.fit_transform(features)
        axes.scatter(*points[: len(source)].T, s=9, color=BLUE, alpha=0.6, lw=0, label="Source")
        axes.scatter(
            *points[len(source) :].T, s=11, color=ORANGE, alpha=0.7, lw=0, marker="^", label="Target"
        )
        axes.set(title=name, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color=GREY)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=2)
    caption = f"t-SNE of the CNN's features for {len(source)} source and {len(target)} target images."
    return picture(figure, "tsne", caption)


def _grad_cam(found: Inspection) -> Picture:
    names, columns, labels = _names(found), len(found.shown), found.target_labels
    figure = Figure((1.4 * columns, 1.65 * (1 + len(found.stages))))
    rows = figure.subplots(1 + len(found.stages), columns, squeeze=False)
    for panels, name in zip(rows, ("Image", *found.stages), strict=True):
        panels[0].set_ylabel(name)
        for column, (axes, row) in enumerate(zip(panels, found.shown, strict=True)):
            axes.imshow(found.crops[column])
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
            label = None if labels is None else labels[row]
            if stage := found.stages.get(name):
                axes.imshow(stage.heat[column], cmap="turbo", alpha=0.45, vmin=0, vmax=1)
            shown = stage.target.predicted[row] if stage else label
            if shown is not None:
                colour = "black" if label in (None, shown) else ORANGE
                axes.set_title(textwrap.fill(names[shown], 18), fontsize=8, color=colour)
    caption = (
        "Grad-CAM for the predicted class, on target images drawn at random. Wrong classes are in orange."
    )
    return picture(figure, "grad-cam", caption)
