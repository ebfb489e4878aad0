"""Edits to the class scheme. Each is one undo step."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mpg.project import Edit, Scheme
from mpg.project.class_colours import COLOUR_BLIND_PALETTE
from mpg.project.presets import Preset, add_class_rows
from mpg.tables import read_classes
from mpg.workflows.export import get_export_codes
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.session import Session


class ClassController:
    """Adds, changes, merges and deletes classes, in order with the editor's other edits."""

    def __init__(self, session: Session, editor: Editor) -> None:
        self._session, self._project, self._editor = session, session.project, editor

    def add_class(self, name: str) -> None:
        """Add a class named `name`, and make it the active class."""
        self._edit_scheme(f"Add class {name.strip()}", lambda scheme: scheme.adding(name))
        self._editor.queue_edit(lambda: self._editor.select_class(self._project.scheme.last_id))

    def update_class(self, class_id: int, **changes: Any) -> None:
        """Change the named fields of a class. If another class has the new `key`, the keys swap."""
        previous = self._project.scheme[class_id]

        def apply_changes(scheme: Scheme) -> Scheme:
            """Return `scheme` with the changes, swapping keys if necessary."""
            key = changes.get("key")
            key_owner = next(
                (other for other in scheme if other.key == key and other != previous), None
            )
            if key and key_owner:
                scheme = scheme.changing(key_owner.id, key="")
                scheme = scheme.changing(class_id, **changes)
                return scheme.changing(key_owner.id, key=previous.key)
            return scheme.changing(class_id, **changes)

        if apply_changes(self._project.scheme) != self._project.scheme:
            self._edit_scheme(f"Edit class {previous.name}", apply_changes)

    def merge_classes(self, class_id: int, *, into: int) -> None:
        """Give the labels of `class_id` to the class `into`, and remove `class_id`."""
        source, target = self._project.scheme[class_id], self._project.scheme[into]
        self._remap_labels(
            f"Merge {source.name} into {target.name}",
            lambda scheme: scheme.merging(class_id, into=into),
            f"The labels of {source.name} are now {target.name}.",
        )

    def delete_class(self, class_id: int) -> None:
        """Delete a class and its labels."""
        name = self._project.scheme[class_id].name
        message = f"Deleted {name} and its labels. Undo brings them back."
        self._remap_labels(
            f"Delete class {name}", lambda scheme: scheme.removing(class_id), message
        )

    def apply_palette(self) -> None:
        """Recolour every class so that people with colour blindness can tell them apart."""

        def recolour_classes(scheme: Scheme) -> Scheme:
            """Return `scheme` with the palette's colours, for as many classes as it has."""
            for label_class, colour in zip(scheme, COLOUR_BLIND_PALETTE):
                scheme = scheme.changing(label_class.id, colour=colour)
            return scheme

        self._edit_scheme("Use safe colours", recolour_classes)

    def apply_preset(self, preset: Preset) -> None:
        """Add the classes of `preset` to the scheme."""
        self._apply_class_list(f"Add {preset.name} classes", preset.apply_to)

    def import_class_list(self, path: Path) -> None:
        """Add the classes that the table at `path` lists to the scheme."""
        self._apply_class_list(
            f"Import {path.name}", partial(add_class_rows, rows=read_classes(path))
        )

    def _apply_class_list(self, title: str, transform: Callable[[Scheme], Scheme]) -> None:
        """Queue a scheme edit, followed by a warning if it changes any export code."""
        previous = self._project.scheme
        self._edit_scheme(title, transform)
        self._editor.queue_edit(partial(self._warn_of_new_codes, previous))

    def _warn_of_new_codes(self, previous: Scheme) -> None:
        """Warn of the classes whose LAS export code differs from that in the `previous` scheme."""
        scheme = self._project.scheme
        old_codes = get_export_codes(previous, ".las", native=False)
        new_codes = get_export_codes(scheme, ".las", native=False)
        if recoded_classes := [
            label_class
            for label_class in scheme
            if label_class.id in old_codes
            and old_codes[label_class.id] != new_codes[label_class.id]
        ]:
            changes = ", ".join(
                f"{label_class.name} to {new_codes[label_class.id]}"
                for label_class in recoded_classes
            )
            self._session.show_warning(f"Export codes changed: {changes}.")

    def _remap_labels(
        self, title: str, transform: Callable[[Scheme], Scheme], message: str
    ) -> None:
        """Queue a scheme edit that rebuilds the labels, in the background. Then show `message`."""
        self._editor.record_edit(
            lambda: Edit(title, scheme=transform(self._project.scheme)),
            lambda _: self._session.show_message(message),
        )

    def _edit_scheme(self, title: str, transform: Callable[[Scheme], Scheme]) -> None:
        """Queue an undo step named `title` that applies `transform` to the scheme at that time."""
        self._editor.queue_edit(
            lambda: self._project.edit(title, scheme=transform(self._project.scheme))
        )
