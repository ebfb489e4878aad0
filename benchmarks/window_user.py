"""The scenarios of window.py that time starting, navigating, clicking, training and exporting."""

import math
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from window_driver import WindowDriver

CLICK_COUNT = 5
DRAG_SECONDS = 3


class SimulatedUser(WindowDriver):
    """Starts the application, and navigates, clicks, trains and exports in it."""

    def measure_empty_start(self):
        """Time the start of the application without a project."""
        self.wait_until(self.window.windowHandle().isExposed)
        self.window.repaint()
        self.metrics["empty_window_s"] = time.time() - self.start_time

    def measure_first_open(self):
        """Time the opening and preparation of new scans, and then import the clicks."""
        self.metrics["first_picture_s"] = self.wait_until(self.has_drawn) - self.start_time
        self.save_screenshot("first")
        self.stalls.clear()
        self.wait_until(lambda: self.scene.clouds)
        self.metrics["whole_picture_s"] = self.wait_until_idle() - self.start_time
        self.metrics["prepared_s"] = self.wait_for_workers() - self.start_time
        if self.arguments.classes:
            self.workspace.classes.import_class_list(self.arguments.classes)
        self.workspace.import_export.import_clicks(self.arguments.clicks)
        self.wait_until_idle()
        self.wait_for_workers()
        self.record_stalls("opening")

    def measure_reopen(self):
        """Time reopening a project, and then navigation, editing, training and export in it."""
        self.metrics["reopened_picture_s"] = self.wait_until(self.has_drawn) - self.start_time
        self.stalls.clear()
        self.metrics["reopened_preview_ready_s"] = self.wait_for_workers() - self.start_time
        self.activate_window()
        initial_revision = self.workspace.project.revision
        self.press_key("Home")
        self.wait_until_idle()
        self.save_screenshot("overview")
        self.metrics["drag_overview_fps"] = self._measure_drag_frame_rate()
        self._measure_overview_click()
        self._measure_zoom_to_facade()
        self.metrics["drag_facade_fps"] = self._measure_drag_frame_rate()
        self._measure_clicks("")
        self.save_screenshot("facade")
        self._measure_lasso_and_undo()
        self._measure_tile_changes()
        self.record_stalls("working")
        self._measure_training()
        self.undo_until(initial_revision)
        self.wait_for_workers()
        self._measure_export()
        self.press_key("Home")
        self.wait_until_idle()

    def _measure_drag_frame_rate(self):
        """Orbit left and right with a mouse move after every frame; return frames per second."""
        x, y = self.scene.camera.width / 2, self.scene.camera.height / 2
        self.send_mouse_event("Press", (x, y))
        start_time = time.time()
        self.frame_times.clear()
        while (fraction := (time.time() - start_time) / DRAG_SECONDS) < 1:
            # Count the frames first, since the move may draw before it returns.
            frame_count, deadline = len(self.frame_times), time.time() + 0.2
            self.send_mouse_event("Move", (x + 10 + 90 * math.sin(math.tau * fraction), y))
            self.wait_until(
                lambda frame_count=frame_count, deadline=deadline: (
                    len(self.frame_times) > frame_count or time.time() > deadline
                )
            )
        frame_rate = len(self.frame_times) / (time.time() - start_time)
        self.send_mouse_event("Move", (x, y))
        self.send_mouse_event("Release", (x, y))
        self.wait_until_idle()
        return frame_rate

    def _click_predicted_class(self, pixel):
        """Click `pixel` with its predicted class.

        Returns the hit, the time of the click, and the seconds until its marker is drawn.
        """
        self.send_mouse_event("Move", pixel)
        hit = self.scene.pick_point(tuple(map(round, pixel)))
        labelling = self.scene.get_point_attributes(hit).labelling
        self.workspace.editor.select_class(int(labelling.class_id[0]))
        self.process_events(0.1)
        self.send_mouse_event("Press", pixel)
        click_time = time.time()
        self.send_mouse_event("Release", pixel)
        self.wait_until(lambda: not self.workspace.editor.is_busy)
        self.frame_times.clear()
        visible_markers = self.workspace.markers.visible_markers
        assert any(hit.point_index in markers.point_indices for markers in visible_markers)
        return hit, click_time, self.wait_until(lambda: self.frame_times) - click_time

    def _wait_for_prediction(self, indices_by_cloud):
        """Wait until the given points are drawn with the current revision's prediction."""
        revision = self.workspace.project.revision
        is_current_by_snapshot = {}

        def has_current_prediction(snapshot, cloud, point_indices):
            entry = next(entry for entry in snapshot.scans if entry.id == cloud.id)
            result = snapshot.paths.load_prediction(entry)
            stale_voxels = result.voxel_of_point[point_indices]
            for part in result.parts:
                if part.provenance.revision == revision:
                    for start, stop in part.spans or [(0, 2**31)]:
                        stale_voxels = stale_voxels[(stale_voxels < start) | (stale_voxels >= stop)]
            return not len(stale_voxels)

        def is_displayed():
            snapshot = self.scene.rendered_request.snapshot
            if snapshot not in is_current_by_snapshot:
                is_current_by_snapshot[snapshot] = all(
                    has_current_prediction(snapshot, cloud, point_indices)
                    for cloud, point_indices in indices_by_cloud.items()
                )
            return is_current_by_snapshot[snapshot] and self.viewer.canvas.is_up_to_date

        return self.wait_until(is_displayed)

    def _measure_overview_click(self):
        """Time one click until its own block, and then the whole project, is predicted again."""
        hit, click_time, _ = self._click_predicted_class(self.get_visible_pixels()[0])
        block_time = self._wait_for_prediction({hit.cloud: [hit.point_index]})
        self.metrics["overview_click_to_its_surroundings_s"] = block_time - click_time
        self.metrics["click_to_whole_project_s"] = self.wait_for_workers() - click_time
        self.wait_until_idle()

    def _measure_zoom_to_facade(self):
        """Zoom to the most central point, and time the complete frame."""
        self.zoom_to_facade()
        start_time = time.time()
        self.metrics["zoom_to_detail_s"] = self.wait_until_idle() - start_time

    def _measure_clicks(self, suffix):
        """Time `CLICK_COUNT` clicks, and store the metrics with `suffix` in their names.

        Each click follows the previous view update by one second, while the prediction of the
        remaining points may still be running.
        """
        pixels = self.get_visible_pixels()
        marker_latencies, view_latencies = [], []
        for click_index in range(CLICK_COUNT):
            pixel = pixels[(1 + click_index + len(suffix)) * len(pixels) // 40]
            _, click_time, marker_latency = self._click_predicted_class(pixel)
            marker_latencies.append(marker_latency)
            view_time = self._wait_for_prediction(self.scene.depth_buffer.visible_indices)
            view_latencies.append(view_time - click_time)
            self.process_events(1)
        for name, aggregate in (("", median), ("_worst", max)):
            self.metrics[f"click_to_marker{suffix}{name}_ms"] = 1000 * aggregate(marker_latencies)
            self.metrics[f"click_to_view{suffix}{name}_s"] = aggregate(view_latencies)

    def _measure_lasso_and_undo(self):
        """Time a large lasso in the overview, and its undo."""
        initial_camera = self.scene.camera
        self.press_key("Home")
        self.wait_until_idle()
        self.wait_for_workers()
        pixel = self.begin_lasso()
        start_time = time.time()
        self.end_lasso(pixel)
        self.metrics["lasso_s"] = self.wait_for_edit() - start_time
        self.metrics["lasso_points"] = self.workspace.project.history.undo_stack[-1].point_count
        self.process_events(1)
        start_time = time.time()
        self.press_key("Ctrl+Z")
        self.metrics["undo_s"] = self.wait_for_edit() - start_time
        self.press_key("C")
        self.workspace.camera_controller.set_camera(initial_camera)
        self.wait_until_idle()

    def _measure_tile_changes(self):
        """Time the slowest of six switches between scans, if the project has several."""
        if len(self.workspace.project.scans) > 1:
            initial_camera, latencies = self.scene.camera, []
            for key in ["PgDown"] * 3 + ["PgUp"] * 3:
                start_time = time.time()
                self.press_key(key)
                latencies.append(self.wait_until_idle() - start_time)
            self.metrics["next_tile_worst_s"] = max(latencies)
            self.workspace.camera_controller.set_camera(initial_camera)
            self.wait_until_idle()

    def _measure_training(self):
        """Time the first training step, and then dragging and clicking during training."""
        training = self.workspace.training
        self.wait_for_workers()
        start_time = time.time()
        self.press_key("Ctrl+T")
        self.metrics["training_starts_s"] = self.wait_until(lambda: training.steps) - start_time
        self.metrics["drag_training_fps"] = self._measure_drag_frame_rate()
        self._measure_clicks("_training")
        training.stop_training()
        self.record_stalls("training")

    def _measure_export(self):
        """Time the export of all scans to a temporary directory."""
        from mpg.workflows.export import ExportOptions

        with TemporaryDirectory() as output_directory:
            start_time = time.time()
            self.workspace.import_export.export_scans(Path(output_directory), ExportOptions(), None)
            self.metrics["export_s"] = self.wait_until_idle() - start_time
            self.record_stalls("export")
