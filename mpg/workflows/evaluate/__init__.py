"""Evaluating the whole pipeline on labelled scans, with a simulated annotator."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from mpg.errors import LabelError
from mpg.method.filters import compute_plf_mask, compute_ppf_mask
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import NO_CLASS, Origin, Project, Scheme, Stroke
from mpg.scans import ReadOptions, compute_fingerprint
from mpg.workflows.evaluate.click_simulation import (
    Click,
    GroundTruth,
    Strategy,
    find_corrective_clicks,
    sample_random_clicks,
)
from mpg.workflows.evaluate.metrics import Evaluation, FilterScore, Score
from mpg.workflows.events import log_failures
from mpg.workflows.label_import import import_labels, read_class_codes
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.learning.preparation import PreparedScans
from mpg.workflows.predict import update_predictions
from mpg.workflows.predict.suggestions import MAX_SUGGESTIONS, SuggestionCollector
from mpg.workflows.project_setup import (
    ScanPaths,
    open_working_project,
    populate_project,
    to_path_list,
)
from mpg.workflows.requests import DEFAULT_TRAINING_OPTIONS, TrainingOptions, check_choice
from mpg.workflows.result_commit import create_committing_listener
from mpg.workflows.settings import find_last_model, set_voxel_size
from mpg.workflows.train import prepare_readable_scans, train_project
from mpg.workflows.train.pretrained import label_with_starting_model, start_from_model

ROUND_COUNT = 8
MIN_CLASS_POINTS = 100  # a rarer class gets no clicks and no score


def evaluate(
    truth: ScanPaths,
    clicks: int | str = 0,
    *,
    labels: ScanPaths = (),
    strategy: Strategy = "even",
    test: ScanPaths = (),
    label_field: str = "classification",
    unlabelled: int | None = 0,
    wrong: float = 0.0,
    options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    voxel_size: float | None = None,
    listener: Listener = log_failures,
    orientation: ReadOptions | None = None,
) -> Evaluation:
    """Simulate clicks on the `truth` scans, train on those and on `labels`, and score the result.

    `clicks` is a count, or a percentage of the points such as "0.1%". Points whose `label_field`
    equals `unlabelled` are neither clicked nor scored. `wrong` is the label noise: the fraction of
    clicks that get a random other class. The `test` scans are scored without being clicked.

    `labels` are finished scans: all their true classes are trained on, and they are not scored.
    With them, `clicks` may be 0.
    """
    check_choice("strategy", strategy, Strategy)
    truth, test, labels = to_path_list(truth), to_path_list(test), to_path_list(labels)
    _check_not_scored(labels, truth + test)
    with open_working_project() as project:
        codes = _add_scans(project, truth, label_field, orientation, listener)
        budget = _parse_click_budget(clicks, sum(map(len, codes.values())))
        project.edit("Classes", scheme=_build_scheme(codes, unlabelled, label_field))
        if budget < len(project.scheme) and not (labels and budget == 0):
            raise LabelError(
                f"{budget} clicks are too few for {len(project.scheme)} classes. "
                "Allow at least one click per class."
            )
        if voxel_size is not None:
            set_voxel_size(project, voxel_size)
        annotator = _SimulatedAnnotator(
            project, _map_codes_to_class_ids(codes, project.scheme), wrong, options.seed
        )
        _add_finished_scans(project, labels, label_field, unlabelled, orientation)
        curve = annotator.run_rounds(strategy, budget, options, listener)
        train_project(project, options, listener=listener)
        score = _score_project(project, annotator.truth)
        filter_scores = _score_filters(project, annotator.truth, options)
        test_score = None
        if test:
            test_score = _score_test_scans(
                project, test, label_field, orientation, options, listener
            )
        return Evaluation(
            **vars(score),
            effort=options.effort,
            strategy=strategy,
            clicks=curve[-1][0],
            curve=curve,
            filters=filter_scores,
            test=test_score,
            finished_scan_count=len(labels),
        )


class _SimulatedAnnotator:
    """Clicks points with their true classes, or with a wrong class at the rate `error_rate`."""

    def __init__(self, project: Project, truth: GroundTruth, error_rate: float, seed: int) -> None:
        self.project, self.truth, self.error_rate = project, truth, error_rate
        self.rng = np.random.default_rng(seed)
        self.class_ids = [label_class.id for label_class in project.scheme]  # those of `truth`

    def run_rounds(
        self, strategy: Strategy, budget: int, options: TrainingOptions, listener: Listener
    ) -> list[tuple[int, float]]:
        """Spend `budget` clicks, and return (click count, preview mIoU) after each round.

        The first round has one random click per class. The other rounds are of equal size.
        """
        project, class_count = self.project, len(self.class_ids)
        scans = prepare_readable_scans(
            project.snapshot(), create_committing_listener(project, listener)
        )
        compute_image_features(scans, project.snapshot(), options, listener)
        if not budget:
            self._run_preview(scans, 0)
            return [(0, _score_project(project, self.truth).miou)]
        round_count = max(
            ROUND_COUNT, math.ceil(budget / MAX_SUGGESTIONS) if strategy == "suggested" else 0
        )
        totals = np.unique(
            np.linspace(class_count, budget, round_count + 1).round().astype(int)
        ).tolist()
        is_planned = strategy in ("even", "proportional")
        planned_clicks = sample_random_clicks(
            self.truth,
            budget if is_planned else class_count,
            self.rng,
            proportional=strategy == "proportional",
        )
        curve, click_count, batch = [], 0, planned_clicks[:class_count]
        for total, next_total in zip(totals, [*totals[1:], budget]):
            self._add_clicks(batch)
            click_count += len(batch)
            batch = self._run_preview(scans, next_total - total if strategy == "suggested" else 0)
            curve.append((click_count, _score_project(project, self.truth).miou))
            if is_planned:
                batch = planned_clicks[total:next_total]
            elif strategy == "corrective":
                batch = find_corrective_clicks(project, self.truth, next_total - total, self.rng)
            listener(Progress("Clicking", total, budget))
        return curve

    def _add_clicks(self, clicks: list[Click]) -> None:
        """Label the clicked points that have a true class, in one edit."""
        clicked_points = defaultdict(list)
        for scan_id, point_index in clicks:
            if (class_id := int(self.truth[scan_id][point_index])) != NO_CLASS:
                if self.rng.random() < self.error_rate:
                    other_ids = [other_id for other_id in self.class_ids if other_id != class_id]
                    class_id = int(self.rng.choice(other_ids))
                clicked_points[scan_id, class_id].append(point_index)
        strokes = (
            Stroke(scan_id, np.array(point_indices), class_id, Origin.CLICK)
            for (scan_id, class_id), point_indices in clicked_points.items()
        )
        self.project.edit("Clicks", strokes)

    def _run_preview(self, scans: PreparedScans, suggestion_count: int) -> list[Click]:
        """Update the preview's predictions, and return up to `suggestion_count` next clicks."""
        preview = ProjectPreview(self.project.snapshot(examples_only=True), scans)
        collector = SuggestionCollector(preview, suggestion_count) if suggestion_count else None
        update_predictions(
            preview, create_committing_listener(self.project, ignore_event), collector
        )
        if collector is None:
            return []
        return [
            (suggestion.scan_id, suggestion.point_index)
            for suggestion in collector.create_event().suggestions
        ]


def _add_scans(
    project: Project,
    paths: ScanPaths,
    field: str,
    orientation: ReadOptions | None,
    listener: Listener,
) -> dict[int, np.ndarray]:
    """Add the scans, and return their (N,) true class codes from `field`, by scan id.

    The code is -1 for a point that is unusable or has no code.
    """
    scan_ids = populate_project(
        project, to_path_list(paths), orientation=orientation, listener=listener
    )
    return {scan_id: read_class_codes(project, scan_id, field) for scan_id in scan_ids}


def _add_finished_scans(
    project: Project,
    paths: list[Path],
    field: str,
    unlabelled: int | None,
    orientation: ReadOptions | None,
) -> None:
    """Add the scans at `paths`, with their true classes in `field` as labels."""
    for path in paths:
        import_labels(project, project.add_scan(path, orientation).id, field, unlabelled=unlabelled)


def _check_not_scored(finished_paths: list[Path], scored_paths: list[Path]) -> None:
    """Raise `LabelError` if a finished scan is one of `scored_paths`, or a copy of one."""
    if not finished_paths:
        return
    scored_names = {compute_fingerprint(path): path.name for path in scored_paths if path.is_file()}
    for path in finished_paths:
        if scored_name := scored_names.get(compute_fingerprint(path)):
            raise LabelError(
                f"{path} has the content of the scored scan {scored_name}, so the model would be "
                "trained on the answers. Give another scan as labels."
            )


def _parse_click_budget(clicks: int | str, point_count: int) -> int:
    """Convert a count, or a percentage of `point_count` such as "0.1%", to a click count."""
    text = str(clicks).strip()
    try:
        return round(float(text[:-1]) / 100 * point_count) if text.endswith("%") else int(text)
    except (ValueError, OverflowError) as error:
        raise LabelError(
            f"clicks must be a count such as 200 or a percentage such as 0.1%; got '{text}'."
        ) from error


def _build_scheme(codes: GroundTruth, unlabelled: int | None, field: str) -> Scheme:
    """Create a class for each code but `unlabelled` that has at least `MIN_CLASS_POINTS` points."""
    counts = sum(
        np.bincount(scan_codes[scan_codes >= 0], minlength=256) for scan_codes in codes.values()
    )
    scheme = Scheme()
    for code in np.flatnonzero(counts >= MIN_CLASS_POINTS).tolist():
        if code != unlabelled:
            scheme = scheme.adding(f"class {code}", code=code)
    if len(scheme) < 2:
        raise LabelError(f"The scans' {field} has fewer than two classes. Name another field.")
    return scheme


def _map_codes_to_class_ids(codes: GroundTruth, scheme: Scheme) -> GroundTruth:
    """Convert each scan's codes to class ids, with `NO_CLASS` for codes not in `scheme`."""
    id_by_code = np.full(257, NO_CLASS, np.uint16)  # The last entry is for the code -1.
    for label_class in scheme:
        id_by_code[label_class.code] = label_class.id
    return {scan_id: id_by_code[scan_codes] for scan_id, scan_codes in codes.items()}


def _score_project(project: Project, truth: GroundTruth) -> Score:
    """Score the project's current labelling against `truth`."""
    predicted = np.concatenate([project.labelling(scan_id).class_id for scan_id in truth])
    return Score.from_class_ids(np.concatenate(list(truth.values())), predicted, project.scheme)


def _score_filters(
    project: Project, truth: GroundTruth, options: TrainingOptions
) -> dict[str, FilterScore]:
    """Score the pseudo-labels that PPF and PLF keep. The result is empty if MPG has not run."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # total, kept, correct
    for scan_id, true_ids in truth.items():
        if evidence := project.paths.load_evidence(project.scans[scan_id]):
            has_truth = true_ids != NO_CLASS
            look_up = partial(evidence.look_up, np.flatnonzero(has_truth))
            masks = {
                "ppf": compute_ppf_mask(look_up("ppf_confidence"), options.ppf_threshold),
                "plf": compute_plf_mask(
                    look_up("plf_agreement"), look_up("plf_entropy"), options.plf_entropy_limit
                ),
            }
            for name, is_kept in masks.items():
                is_correct = is_kept & (look_up(f"{name}_class") == true_ids[has_truth])
                counts[name] += (len(is_kept), is_kept.sum(), is_correct.sum())
    scores = {}
    for name, filter_counts in counts.items():
        total_count, kept_count, correct_count = filter_counts.tolist()
        accuracy = 100 * correct_count / kept_count if kept_count else None
        scores[name] = FilterScore(100 * kept_count / total_count, accuracy)
    return scores


def _score_test_scans(
    trained_project: Project,
    paths: ScanPaths,
    field: str,
    orientation: ReadOptions | None,
    options: TrainingOptions,
    listener: Listener,
) -> Score:
    """Label the scans at `paths` with the last model of `trained_project`, and score them."""
    with open_working_project() as project:
        start_from_model(project, Path(str(find_last_model(trained_project))))
        codes = _add_scans(project, paths, field, orientation, listener)
        label_with_starting_model(project, options, listener)
        return _score_project(project, _map_codes_to_class_ids(codes, project.scheme))
