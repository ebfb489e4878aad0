"""Measure mIoU against gestures, for a simulated annotator who finishes a labelled facade.

    python benchmarks/gestures.py SCAN DIRECTORY [--tools NAME...] [--gestures 300] [--seed 0]

The annotator makes corrective clicks, and then mends one wrong region after another in Finish mode.
With `--tools` and no name, the corrective clicks go on to the end. DIRECTORY keeps the project and
its caches between runs. The JSON output has a "curve", as that of `mpg evaluate --json` has.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from finishing import NEIGHBOUR_COUNT, find_largest_error
from gesture_views import View, create_views, drag_rectangle
from scipy.spatial import cKDTree
from selection import VIEW_SIZE

from mpg.progress import ignore_event
from mpg.project import Project, Stroke, is_project
from mpg.scans import read_field
from mpg.workflows.clean_up import plan_absorption
from mpg.workflows.evaluate.click_simulation import find_corrective_clicks, sample_random_clicks
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.finishing import freeze_predictions, unfreeze_predictions
from mpg.workflows.finishing.regions import apply_local_click
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project
from mpg_annotator.model.pointcloud.point_cloud import open_cloud
from mpg_annotator.model.pointcloud.wall_outlines import load_wall_outlines
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.component_selection import select_component
from mpg_annotator.model.selection.object_selection import Click, ObjectSelection
from mpg_annotator.model.selection.point_selection import EditMode, SelectedPoints
from mpg_annotator.model.selection.repeat_search import propose_repeats

NEW_TOOLS = ("click", "object", "part", "repeats", "relabel", "absorb")
CLICKS_PER_CLASS = 3  # in a round
FIRST_ROUND_COUNT = 4
RELABEL_INTERVAL = 40  # gestures
MIN_CORRECTED_FRACTION = 0.5  # of a region's cost, for a previewed selection to be worth a click
MIN_CLICK_FRACTION = 0.1  # of a region that a local click corrects, for another click to follow
MAX_PART_CONTACT = 0.05  # the fraction of a region's links that lead to more of its shown class
REPEAT_SIZES = (0.5, 4.0)  # metres: the least and most extent of an example


class Annotator:
    """Labels one scan, and sees `truth` only to choose gestures and to judge their results."""

    def __init__(self, project: Project, path: Path, seed: int) -> None:
        self.project, self.entry = project, project.add_scan(path)
        while project.history.undo_stack:
            project.undo()
        codes, scheme = read_field(path, "classification"), project.scheme
        self.truth = np.zeros(len(codes), np.uint16)
        for code in np.unique(codes[codes > 0]).tolist():
            scheme = scheme.adding(f"class {code}", code=code)
            self.truth[codes == code] = scheme.last_id
        project.edit("Classes", scheme=scheme)
        self.rng, self.options = np.random.default_rng(seed), TrainingOptions("preview", seed)
        self.shown = np.zeros_like(self.truth)
        self.curve = [(0, 0.0)]
        self.key_counts: list[int] = []  # of class and tool keys, at each later point of `curve`
        self._key_count, self._settings = 0, {"tool": "click"}
        self.totals: dict[str, Counter] = defaultdict(Counter)  # by tool

    @property
    def gesture_count(self) -> int:
        return self.curve[-1][0]

    def press_keys(self, **settings: object) -> None:
        """Count a key press for each of `settings`, the tool or the class, that changes."""
        self._key_count += len(settings.items() - self._settings.items())
        self._settings |= settings

    def record_gestures(self, tool: str, count: int) -> None:
        """Count `count` gestures of `tool`, and score the labelling that they have left."""
        self.shown = self.project.labelling(self.entry.id).class_id
        miou = Score.from_class_ids(self.truth, self.shown, self.project.scheme).miou
        self.totals[tool].update(uses=1, gestures=count, miou=miou - self.curve[-1][1])
        self.curve.append((self.gesture_count + count, miou))
        self.key_counts.append(self._key_count)

    def click_round(self) -> None:
        """Make a round of clicks as `mpg evaluate --strategy corrective` does, and relabel."""
        truth, class_count = {self.entry.id: self.truth}, len(self.project.scheme)
        if self.gesture_count:
            count = CLICKS_PER_CLASS * class_count
            clicks = find_corrective_clicks(self.project, truth, count, self.rng)
        else:
            clicks = sample_random_clicks(truth, class_count, self.rng)
        for scan_id, point in sorted(clicks, key=lambda click: self.truth[click[1]]):
            self.press_keys(class_id=self.truth[point])
            self.project.click(scan_id, point, int(self.truth[point]))
        train_project(self.project, self.options)
        self.record_gestures("corrective clicks", len(clicks))


@dataclass(frozen=True)
class Choice:
    """A selection whose effect the annotator can foresee on screen."""

    tool: str
    gain: float
    select_points: Callable[[], SelectedPoints]


class Finisher:
    """Mends the largest wrong region with whichever of `tools` suits it."""

    def __init__(self, annotator: Annotator, tools: Collection[str]) -> None:
        self.annotator, self.tools, self.project = annotator, tools, annotator.project
        project, entry, self.truth = annotator.project, annotator.entry, annotator.truth
        self.cloud = open_cloud(project.paths, entry, ignore_event, lambda _: None)
        (self.outlines,) = load_wall_outlines(project.snapshot(), [entry.id], ignore_event)
        self.views = create_views(project, self.cloud, self.outlines)
        distances = np.full((len(self.views), len(self.truth)), np.inf)
        for row, view in zip(distances, self.views):
            offsets = view.pixels[view.visible_points] / VIEW_SIZE - 0.5
            row[view.visible_points] = np.abs(offsets).max(axis=1)
        self.view_of_point = distances.argmin(axis=0)
        self.is_hidden = np.isinf(distances.min(axis=0))
        self.is_skipped = self.is_hidden.copy()  # or tried since the last relabelling
        self.neighbours = cKDTree(self.cloud.scan.xyz).query(self.cloud.scan.xyz, NEIGHBOUR_COUNT)[
            1
        ]
        self.class_weights = 1 / np.bincount(self.truth).clip(1)
        self.futile_repeat_classes: set[int] = set()
        freeze_predictions(project, [entry.id])
        annotator.record_gestures("finish mode", 1)

    def compute_costs(self, class_ids: np.ndarray | int) -> np.ndarray:
        """Return each point's cost if it shows `class_ids`. Errors in small classes cost more."""
        is_wrong = (self.truth != class_ids) & (self.truth > 0)
        return is_wrong * (self.class_weights[self.truth] + self.class_weights[class_ids])

    def keep_if_better(self, tool: str, gesture_count: int = 1) -> bool:
        """Count the last edit's gestures. Undo it and return False if it has added to the costs."""
        previous_cost = self.compute_costs(self.annotator.shown).sum()
        shown = self.project.labelling(self.cloud.id).class_id
        is_better = self.compute_costs(shown).sum() <= previous_cost
        if not is_better:
            self.project.undo()
            self.annotator.totals[tool].update(undone=1)
        self.annotator.record_gestures(tool, gesture_count + (not is_better))
        return bool(is_better)

    def mend_region(self) -> None:
        """Use the best selection that can be foreseen if it is good, and else a local click."""
        shown, costs = self.annotator.shown, self.compute_costs(self.annotator.shown)
        weights = costs * ~self.is_skipped
        point, region = find_largest_error(self.neighbours, self.truth, shown, weights)
        class_id, view = int(self.truth[point]), self.views[self.view_of_point[point]]
        gains = costs - self.compute_costs(class_id)
        choices = self.list_choices(view, point, region, gains)
        best = max(choices, key=lambda choice: choice.gain, default=Choice("", 0, list))
        self.is_skipped[point] = True
        if "click" in self.tools and best.gain < MIN_CORRECTED_FRACTION * costs[region].sum():
            self.annotator.press_keys(tool="click", class_id=class_id)
            apply_local_click(self.project, self.cloud.id, point, class_id)
            if self.keep_if_better("click"):
                is_corrected = self.annotator.shown[region] == class_id
                self.is_skipped[region] |= is_corrected.mean() < MIN_CLICK_FRACTION
                return
        if best.gain > 0 and self.label_points(view, best.select_points(), class_id, best.tool):
            if "repeats" in self.tools and best.tool != "part":
                self.label_repeats(view, self.project.history.undo_stack[-1].strokes[0])
        else:
            self.is_skipped[region] = True

    def list_choices(
        self, view: View, point: int, region: np.ndarray, gains: np.ndarray
    ) -> list[Choice]:
        """Return the hovered object, the connected part and a rectangle at `point`."""
        context, selections = view.create_context(self.project), {}
        if "object" in self.tools:
            selection = ObjectSelection(view.selection_view, (Click(tuple(view.pixels[point])),))
            selections["object"] = list(selection.compute_candidates().select_points(context))
        links = self.neighbours[region]
        is_contact = (self.annotator.shown[links] == self.annotator.shown[point]) & (
            gains[links] < 0
        )
        if "part" in self.tools and is_contact.mean() < MAX_PART_CONTACT:
            selections["part"] = list(select_component(context, Hit(self.cloud, point)))
        choices = [
            Choice(tool, sum(gains[points].sum() for _, points in chunks), chunks.__iter__)
            for tool, chunks in selections.items()
        ]
        if "rectangle" in self.tools:
            edges, gain = view.aim_rectangle(point, gains)
            mask = drag_rectangle(edges, self.annotator.rng)
            choices.append(Choice("rectangle", gain, partial(context.select_by_mask, mask)))
        return choices

    def label_points(
        self, view: View, selected: SelectedPoints, class_id: int, tool: str, gesture_count: int = 1
    ) -> bool:
        """Give `selected` the class as the window does, and return whether the edit was kept."""
        context = view.create_context(self.project)
        if tool != "repeats":  # Ctrl+L is counted as a gesture.
            self.annotator.press_keys(tool=tool, class_id=class_id)
        if strokes := context.build_strokes(selected, EditMode.LABEL, class_id):
            self.project.edit(tool, strokes)
            return self.keep_if_better(tool, gesture_count)
        self.annotator.record_gestures(tool, gesture_count)
        return False

    def label_repeats(self, view: View, example: Stroke) -> None:
        """Find the repeats of `example` if it has an object's size, and keep the useful ones.

        Once a class's repeats have gained less for each gesture than the example, they are not
        asked for again.
        """
        class_id = example.class_id
        extent = np.ptp(view.pixels[example.point_indices], axis=0)
        extent *= view.selection_view.camera.metres_per_pixel
        is_object = REPEAT_SIZES[0] < extent.min() and extent.max() < REPEAT_SIZES[1]
        if class_id in self.futile_repeat_classes or not is_object:
            return
        (_, previous_miou), (_, miou) = self.annotator.curve[-2:]
        snapshot, outlines = self.project.snapshot(), self.outlines
        repeats = propose_repeats(
            snapshot, self.cloud, example, outlines, ignore_event, uses_image_features=True
        )
        gains = self.compute_costs(self.annotator.shown) - self.compute_costs(class_id)
        repeat_gains = np.array([gains[repeat.point_indices].sum() for repeat in repeats])
        is_likely = np.array([repeat.is_likely for repeat in repeats], bool)
        # A cost of 1 is about one class's whole IoU.
        gesture_value = (miou - previous_miou) / 100 * len(snapshot.scheme)
        is_toggled = np.where(is_likely, -repeat_gains, repeat_gains) > gesture_value
        is_included, toggle_count = is_likely ^ is_toggled, int(is_toggled.sum())
        gain = repeat_gains[is_included].sum()
        if gain > toggle_count * gesture_value:
            chunks = [(self.cloud, repeats[i].point_indices) for i in np.flatnonzero(is_included)]
            self.label_points(view, iter(chunks), class_id, "repeats", toggle_count + 2)
        else:
            self.annotator.record_gestures("repeats", 2)  # Ctrl+L and Esc
        if gain < (toggle_count + 2) * gesture_value:
            self.futile_repeat_classes.add(class_id)

    def relabel_scan(self) -> None:
        """Leave Finish mode so that the strokes teach, and then enter it again or undo."""
        unfreeze_predictions(self.project, [self.cloud.id])
        train_project(self.project, self.annotator.options)
        if self.keep_if_better("relabel"):
            self.is_skipped = self.is_hidden.copy()
            freeze_predictions(self.project, [self.cloud.id])
            self.annotator.record_gestures("finish mode", 1)

    def absorb_parts(self) -> None:
        """Absorb the parts below the default size."""
        self.project.edit("Absorb", plan_absorption(self.project.snapshot(), self.cloud.entry)[0])
        self.keep_if_better("absorb", 2)


def annotate_scan(annotator: Annotator, tools: Collection[str], gesture_count: int) -> None:
    """Let `annotator` work until it has made at least `gesture_count` gestures."""
    while annotator.gesture_count < gesture_count and (
        not tools or len(annotator.curve) <= FIRST_ROUND_COUNT
    ):
        annotator.click_round()
    if not tools:
        return
    finisher = Finisher(annotator, tools)
    while (start_count := annotator.gesture_count) < gesture_count:
        while annotator.gesture_count < min(start_count + RELABEL_INTERVAL, gesture_count):
            finisher.mend_region()
        if "relabel" in tools:
            finisher.relabel_scan()
        if "absorb" in tools:
            finisher.absorb_parts()


def main() -> None:
    """Print the curve, and each tool's uses, gestures and gain in mIoU."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tools", nargs="*", choices=[*NEW_TOOLS, "rectangle"], default=NEW_TOOLS)
    parser.add_argument("--gestures", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    directory = arguments.directory
    with Project(directory) if is_project(directory) else Project.create(directory) as project:
        annotator = Annotator(project, arguments.scan, arguments.seed)
        annotate_scan(annotator, arguments.tools, arguments.gestures)
        score = Score.from_class_ids(annotator.truth, annotator.shown, project.scheme)
    results = {
        "tools": annotator.totals,
        "curve": annotator.curve[1:],
        "keys": annotator.key_counts,
    }
    print(json.dumps(score.to_json() | results))


if __name__ == "__main__":
    main()
