"""The scenario of window.py that times each finishing edit, and the longest stall during it."""

import time
from collections import defaultdict
from contextlib import contextmanager

from window_driver import WindowDriver


class FinishingUser(WindowDriver):
    """Corrects a project's prediction with each of the finishing tools, and undoes it all."""

    def measure_finishing(self):
        """Time Finish mode, its clicks and locks, the selection tools, and reviewing a file."""
        self.wait_until(self.has_drawn)
        self.wait_for_workers()
        self.activate_window()
        initial_revision = self.workspace.project.revision
        self.press_key("Home")
        self.wait_until_idle()
        with self._time_edit("finish_mode"):
            self.press_key("Ctrl+F")
        self._measure_locked_lasso()
        self.zoom_to_facade()
        self.wait_until_idle()
        self.press_key("F")
        self.wait_until_idle()
        self._measure_object_and_repeats()
        for name, key in (("local_click", "C"), ("fill", "G"), ("part", "J")):
            self._measure_click_and_undo(name, key)
        self._measure_absorption()
        self._measure_review()
        self.undo_until(initial_revision)
        self.press_key("C")
        self.press_key("Shift+H")
        self.press_key("Home")
        self.wait_until_idle()

    @contextmanager
    def _time_block(self, name):
        """Store the seconds and the longest stall of the block under `name`."""
        self.process_events(0.1)
        self.wait_until_idle()
        self.stalls.clear()
        start_time = time.time()
        yield
        self.metrics[f"{name}_s"] = time.time() - start_time
        self.process_events(0.5)
        self.record_stalls(name)
        self.save_screenshot(name)

    @contextmanager
    def _time_edit(self, name):
        """Time the block, which must start an edit, until that is drawn. Store its size too."""
        project = self.workspace.project
        revision = project.revision
        with self._time_block(name):
            yield
            self.wait_for_edit()
        assert project.revision != revision, f"{name} made no edit"
        if project.revision > revision and project.history.undo_stack[-1].point_count:
            self.metrics[f"{name}_points"] = project.history.undo_stack[-1].point_count

    def _find_pixel(self, class_rank):
        """Return a central pixel of the visible class with `class_rank` larger ones, if any.

        Another class becomes the active one, so that an edit there changes something.
        """
        pixels_by_class = defaultdict(list)
        pixels = self.get_visible_pixels()
        for pixel in pixels[:: 1 + len(pixels) // 200].round().astype(int).tolist():
            if hit := self.scene.pick_point(tuple(pixel)):
                class_id = int(self.scene.get_point_attributes(hit).labelling.class_id[0])
                pixels_by_class[class_id].append(pixel)
        class_ids = sorted(pixels_by_class, key=lambda key: -len(pixels_by_class[key]))
        class_id = class_ids[min(class_rank, len(class_ids) - 1)]
        scheme = self.workspace.project.scheme
        self.workspace.editor.select_class(next(row.id for row in scheme if row.id != class_id))
        return pixels_by_class[class_id][0]

    def _click_pixel(self, pixel):
        """Move to `pixel`, and click there."""
        for action in ("Move", "Press", "Release"):
            self.send_mouse_event(action, pixel)

    def _measure_click_and_undo(self, name, key):
        """Time a click on the largest visible class with the tool `key`, and its undo and redo."""
        self.press_key(key)
        pixel = self._find_pixel(0)
        with self._time_edit(name):
            self._click_pixel(pixel)
        for step, step_key in (("undo", "Ctrl+Z"), ("redo", "Ctrl+Y")):
            with self._time_edit(f"{name}_{step}"):
                self.press_key(step_key)
        self.press_key("Ctrl+Z")
        self.wait_until_idle()

    def _measure_locked_lasso(self):
        """Time locking the first class, and a large lasso of the second that must avoid it."""
        revision, editor = self.workspace.project.revision, self.workspace.editor
        first_class, second_class, *_ = self.workspace.project.scheme
        editor.select_class(first_class.id)
        with self._time_edit("lock"):
            self.press_key("Ctrl+K")
        editor.select_class(second_class.id)
        pixel = self.begin_lasso()
        with self._time_edit("locked_lasso"):
            self.end_lasso(pixel)
        self.undo_until(revision)

    def _measure_object_and_repeats(self):
        """Time the Object tool on the second largest visible class, and its repeats."""
        selection, repeats = self.workspace.object_selection, self.workspace.repeats
        pixel = self._find_pixel(1)
        with self._time_block("object_view"):
            self.press_key("W")
            self.process_events(0.1)
            self.wait_until(lambda: not selection.encoding_progress)
        with self._time_edit("object"):
            self._click_pixel(pixel)
        with self._time_block("repeats_search"):
            self.press_key("Ctrl+L")
            self.wait_until_idle()
        if repeats.included_indices:
            with self._time_edit("repeats"):
                self.press_key("Return")
        self.press_key("Escape")

    def _measure_absorption(self):
        """Time the search for small parts in its dialog, and absorbing them."""
        with self._time_block("absorption_search"):
            self.press_key("Ctrl+J")
            self.wait_until(lambda: self.workspace.clean_up.absorption)
        with self._time_edit("absorption"):
            self.application.activeModalWidget().accept_button.click()
        self.activate_window()

    def _measure_review(self):
        """Time loading the codes of --field as the prediction, if the scans have any."""
        from mpg_annotator.model.scan_import.class_policy import ClassUsage

        controller, scan_ids = self.workspace.existing_classes, self.workspace.project.scans
        with self._time_block("review_prompt"):
            controller.read_prompt(scan_ids, self.arguments.field, controller.prompt_requested.emit)
            self.wait_until(self.application.activeModalWidget)
        dialog = self.application.activeModalWidget()
        if dialog.accept_button.isEnabled():
            with self._time_edit("review"):
                dialog.usage_buttons[ClassUsage.REVIEW].click()
                dialog.accept_button.click()
                self.wait_until(lambda: not self.workspace.session.tasks.is_busy)
        else:
            dialog.reject()
        self.activate_window()
