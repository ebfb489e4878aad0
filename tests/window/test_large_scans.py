"""The optimisations for large scans, tested on small scans with lowered thresholds."""

import threading
from dataclasses import replace

import laspy
import numpy as np
import pytest
from PySide6.QtCore import QPoint
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication

from mpg.project import NO_CLASS, ProjectPaths
from mpg.scans import ReadOptions, load_scan, read_header
from mpg.scans.subsampling import read_subsamples
from mpg.workflows.events import ResultReady
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.feature_cache import CachedScans, FeatureCache
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.predict import update_predictions
from mpg.workflows.requests import PreviewRequest, VisiblePoints
from mpg.workflows.result_commit import commit_results, create_committing_listener
from mpg_annotator.model.pointcloud.point_cloud import PointCloud


def write_street(path, length=400):
    """Write a wall and pavement that span several blocks, with points ordered along x."""
    along, across = np.mgrid[0:length:0.05, -0.5:0.5:0.05].reshape(2, -1)
    header = laspy.LasHeader(point_format=7)
    header.offsets, header.scales = [691_000, 5_336_000, 0], [0.001] * 3
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = 691_000 + along, 5_336_000 + across.clip(max=0), across.clip(min=0)
    scan.red = scan.green = scan.blue = np.where(across > 0, 50_000, 20_000)
    scan.write(path)
    return along, across


@pytest.fixture
def small_subsamples(monkeypatch):
    monkeypatch.setattr(
        "mpg.scans.subsampling.SUBSAMPLE_LEVELS", ((20, 2000), (50, 8000), (50, 10**6))
    )
    monkeypatch.setattr("mpg.scans.subsampling.MAX_SUBSAMPLE_FRACTION", 0.5)


@pytest.mark.parametrize("name", ["street.las", "street.laz"])
def test_read_subsamples_returns_source_points_from_the_whole_file(
    tmp_path, small_subsamples, name
):
    write_street(tmp_path / name)
    complete = load_scan(tmp_path / name, tmp_path / "cache")
    colour_by_position = dict(
        zip(map(tuple, (complete.xyz + complete.frame.origin).round(2)), complete.rgb[:, 0])
    )
    samples = list(read_subsamples(read_header(tmp_path / name), ReadOptions()))
    assert [len(sample) for sample in samples] == pytest.approx([2000, 8000], rel=0.1)
    for sample in samples:
        positions = (sample.xyz + sample.frame.origin).round(2)
        assert np.ptp(positions[:, 0]) > 350
        assert [colour_by_position[tuple(position)] for position in positions] == sample.rgb[
            :, 0
        ].tolist()


@pytest.mark.parametrize("is_moved", [True, False])
def test_subsample_is_displayed_but_cannot_be_labelled(
    user, walls, small_subsamples, monkeypatch, is_moved
):
    may_read, open_scan = threading.Event(), ProjectPaths.open_scan
    monkeypatch.setattr(
        ProjectPaths, "open_scan", lambda *arguments: may_read.wait() and open_scan(*arguments)
    )
    try:
        user.controller.open_paths([walls.path])
        user.workspace.classes.add_class("wall")
        user.wait_until(
            lambda: sum(len(layer.point_indices) for layer in user.scene.render_data.layers) > 7000
        )
        user.wait_until(lambda: "A sample of walls.las" in user.window.status_bar.hint_label.text())
        assert user.get_colour_at(user.project_position(4, -2, 0))[1] > 60
        for tool, wall_points in (("Click", [(4, 2)]), ("Rectangle", [(1, 1), (7, 4)])):
            user.workspace.editor.update_settings(tool=tool)
            messages = []
            user.workspace.session.message_posted.connect(messages.append)
            user.drag_mouse(user.project_wall_points(*wall_points), wait=False)
            assert (
                "once the scan has been read"
                in user.wait_until(lambda messages=messages: messages)[0].text
            )
        if is_moved:
            user.workspace.camera_controller.set_camera(replace(user.scene.camera, span=3))
        camera = user.scene.camera
    finally:
        may_read.set()
    user.wait_until_idle()
    (layer,) = user.scene.render_data.layers
    assert len(layer.point_indices) == len(walls.xyz)
    assert (user.scene.camera == camera) == is_moved, "only an unmoved camera is reframed"
    assert not len(user.project.get_labels(1))


def test_subsample_is_removed_when_the_scan_fails_to_load(
    user, walls, small_subsamples, monkeypatch
):
    open_scan = ProjectPaths.open_scan
    monkeypatch.setattr(
        ProjectPaths, "open_scan", lambda *arguments: walls.path.unlink() or open_scan(*arguments)
    )
    user.open_paths(walls.path)
    assert "walls.las" in user.warning_text and not user.scene.render_data.layers


def grab_screen(user):
    """Return the canvas pixels from the screen, since grabbing the canvas would render it again."""
    user.wait_until(lambda: user.window.viewer.canvas.is_up_to_date)
    corner = user.input_overlay.mapTo(user.window, QPoint(0, 0))
    screenshot = QApplication.primaryScreen().grabWindow(
        user.window.winId(),
        corner.x(),
        corner.y(),
        user.input_overlay.width(),
        user.input_overlay.height(),
    )
    image = screenshot.toImage().convertToFormat(QImage.Format.Format_RGBA8888)
    return np.frombuffer(image.constBits(), np.uint8).astype(int)


def test_progressive_frame_equals_a_single_pass_frame(user_at_walls, monkeypatch):
    user, canvas, renders = user_at_walls, user_at_walls.window.viewer.canvas, []
    monkeypatch.setattr("mpg_annotator.viewer.canvas.BATCH_POINT_COUNT", 2000)
    monkeypatch.setattr("mpg_annotator.viewer.canvas.RENDER_STEP_SECONDS", 0)
    monkeypatch.setattr("mpg_annotator.viewer.canvas.MAX_FRAME_DELAY_SECONDS", 1000)
    user.move_mouse((-20, -20))
    before = grab_screen(user)
    canvas.GetRenderWindow().AddObserver("EndEvent", lambda *_: renders.append(None))
    user.scene.set_colour_mode("Height")
    user.wait_until_idle()
    progressive = grab_screen(user)
    assert len(renders) > 10 and (progressive != before).mean() > 0.1
    canvas.repaint()
    assert (grab_screen(user) != progressive).mean() < 0.001


def test_slow_renderer_draws_fewer_points_only_while_the_camera_moves(user_at_walls, monkeypatch):
    user, canvas = user_at_walls, user_at_walls.window.viewer.canvas

    def count_drawn_points():
        actors = canvas.GetRenderWindow().GetRenderers().GetFirstRenderer().GetActors()
        inputs = (actor.GetMapper().GetInput() for actor in actors if actor.GetVisibility())
        return sum(poly_data.GetNumberOfPoints() for poly_data in inputs)

    def measure_moving_fraction(frame_seconds):
        monkeypatch.setattr("mpg_annotator.viewer.canvas.MOVING_FRAME_SECONDS", frame_seconds)
        for _ in range(8):
            user.workspace.camera_controller.set_camera(
                replace(user.scene.camera, yaw=user.scene.camera.yaw + 0.01)
            )
            canvas.grabFramebuffer()
        return count_drawn_points() / len(user.scene.render_data.layers[0].point_indices)

    assert measure_moving_fraction(1000) == 1
    assert measure_moving_fraction(0) == 1, "the point count is below MIN_MOVING_POINTS"
    monkeypatch.setattr("mpg_annotator.viewer.canvas.MIN_MOVING_POINTS", 100)
    assert 0 < measure_moving_fraction(0) < 0.1 and not canvas.is_up_to_date
    user.wait_until(lambda: canvas.is_up_to_date)


def test_closing_with_a_pending_frame_does_not_crash(user_at_walls, monkeypatch):
    monkeypatch.setattr("mpg_annotator.viewer.canvas.IDLE_MILLISECONDS", 200)
    user, polls = user_at_walls, []
    scan = user.project.scans[1].path
    user.click_pixels(user.project_position(4, 0, 2))
    user.press_keys("Ctrl+W")
    user.open_paths(scan)
    user.workspace.session.polled.connect(lambda: polls.append(None))
    user.wait_until(lambda: len(polls) > 10)
    assert len(user.project.get_labels(1)) == 1


def click_both_classes(project, along, across, metres):
    for name, side in (("wall", 0.3), ("pavement", -0.3)):
        point = np.hypot(along - metres, across - side).argmin()
        project.click(1, int(point), project.scheme.find(name).id)


def test_preview_predicts_visible_blocks_first(assisted_user, tmp_path):
    user, (along, across), names = assisted_user, write_street(tmp_path / "street.las"), []
    user.open_paths(tmp_path / "street.las", classes=("wall", "pavement"))
    user.wait_for_workers()
    position = user.scene.clouds[0].get_positions(len(along) - 2000)
    user.workspace.camera_controller.set_camera(
        replace(user.scene.camera, span=3).with_target(position)
    )
    user.wait_until_idle()
    user.workspace.session.event_received.connect(
        lambda event: isinstance(event, ResultReady) and names.append(event.name)
    )
    click_both_classes(user.project, along, across, 395)
    user.wait_for_workers()
    assert ["+" in name for name in names] == [True, False], (
        "a partial result, then the complete one"
    )
    assert user.project.labelling(1).class_id.all()


def test_partial_predictions_equal_the_complete_prediction(user, tmp_path):
    along, across = write_street(tmp_path / "street.las")
    user.open_paths(tmp_path / "street.las", classes=("wall", "pavement"))
    project, feature_cache = user.project, FeatureCache()
    prepare_scans(project.snapshot(), listener=create_committing_listener(project, lambda _: None))

    def collect_predictions(*metres):
        """Return the class ids after each result, moving the view to the next of `metres`."""
        predictions, snapshot = [], project.snapshot(examples_only=True)
        visible_indices = (np.flatnonzero(abs(along - distance) < 1) for distance in metres)
        views = [
            VisiblePoints({1: points}, {1: np.ones(len(points))}) for points in visible_indices
        ]

        def handle_event(event):
            if isinstance(event, ResultReady):
                assert commit_results(project, [event])
                predictions.append(project.labelling(1).class_id)

        preview = ProjectPreview(
            snapshot, CachedScans(PreviewRequest(snapshot, (1,)), feature_cache)
        )
        update_predictions(
            preview,
            handle_event,
            get_visible_points=lambda: views[min(len(predictions), len(views) - 1)],
        )
        return predictions

    click_both_classes(project, along, across, 398)
    partial, complete = collect_predictions(398)
    assert (partial[along > 390] == complete[along > 390]).all() and complete.all()
    assert (partial[along < 100] == NO_CLASS).all()

    click_both_classes(project, along, -across, 398)  # Swapped classes change every prediction.
    one_end, both_ends, after = collect_predictions(398, 2)
    for prediction, updated_mask, unchanged_mask in (
        (one_end, along > 390, along < 200),
        (both_ends, along < 10, along == 200),
    ):
        assert (prediction[updated_mask] == after[updated_mask]).all()
        assert (prediction[unchanged_mask] == complete[unchanged_mask]).all()
    assert (both_ends[along > 390] == after[along > 390]).all()
    assert (after != complete).mean() > 0.8


def test_main_thread_reads_only_single_points(user_at_walls, monkeypatch):
    """A large scan is memory-mapped, so a bulk read could block on disk."""
    user, reads = user_at_walls, {True: [], False: []}

    def wrap_reader(read):
        def record_read(cloud, points):
            reads[threading.current_thread() is threading.main_thread()].append(np.size(points))
            return read(cloud, points)

        return record_read

    for name in ("get_local_xyz", "get_positions"):
        monkeypatch.setattr(PointCloud, name, wrap_reader(getattr(PointCloud, name)))
    user.scroll_wheel(user.project_position(4, 0, 2), 2)
    user.click_pixels(user.project_position(4, 0, 2))
    user.press_keys("L")
    user.drag_lasso(3, 5, 1, 3)
    assert max(reads[True]) == 1 and max(reads[False]) > 1000
