"""The choice of the classes that are split into objects."""

import re
from collections.abc import Collection
from dataclasses import replace

from mpg.project import Project, Snapshot

OBJECT_CLASSES_KEY = "object_classes"  # a setting: by class id, whether the user has it split
WINDOW_PATTERN = re.compile(r"(window|fenster|fenêtre|skylight)s?\b|\b(glazing|glass)\b")
DOOR_PATTERN = re.compile(r"\b(door(way)?|gate(way)?)s?\b|tür(en)?\b")
OTHER_OPENING_PATTERN = re.compile(r"\b(shop|opening|(shop|store) ?front)s?\b")
# Things on or beside an opening, which are often named after it.
ACCESSORY_PATTERN = re.compile(
    r"\b(sill|frame|shutter|blind|sign|signage|step|handle|knob|bell|mat|post|lintel|ledge|trim|"
    r"surround|reveal|jamb|mullion|grille|bar|box|boxe|awning|canopy|railing|balustrade|"
    r"mou?lding|appui|cadre|volet)s?\b"
)
BACKGROUND_PATTERN = re.compile(
    r"\b(wall|fa[cç]ade|ground|terrain|floor|ceiling|roof|road|pavement|eave|soffit|mou?lding|"
    r"vegetation|water|clutter|other|interior|noise|unclassified|unassigned)s?\b"
)


def is_opening(class_name: str) -> bool:
    """Return whether `class_name` names an opening in a wall, such as a window or a door."""
    name = _normalise_name(class_name)
    patterns = (WINDOW_PATTERN, DOOR_PATTERN, OTHER_OPENING_PATTERN)
    return any(pattern.search(name) for pattern in patterns) and not ACCESSORY_PATTERN.search(name)


def is_window(class_name: str) -> bool:
    """Return whether `class_name` names a glazed opening."""
    return is_opening(class_name) and bool(WINDOW_PATTERN.search(_normalise_name(class_name)))


def is_background(class_name: str) -> bool:
    """Return whether `class_name` names a surface that nobody counts, such as wall or ground."""
    return not is_opening(class_name) and bool(
        BACKGROUND_PATTERN.search(_normalise_name(class_name))
    )


def _normalise_name(class_name: str) -> str:
    """Return `class_name` in lower case, with a space for each run of other than letters."""
    return re.sub(r"[\W\d_]+", " ", class_name.casefold())


def get_class_choices(project: Project | Snapshot) -> dict[int, bool]:
    """Return by class id whether the user wants it split. Other classes are left automatic."""
    stored = project.settings.get(OBJECT_CLASSES_KEY)
    choices = stored if isinstance(stored, dict) else {}
    return {row.id: bool(choices[str(row.id)]) for row in project.scheme if str(row.id) in choices}


def set_class_split(project: Project, class_id: int, is_split: bool) -> None:
    """Choose whether one class is split into objects, and leave the other classes as they are."""
    choices = get_class_choices(project) | {project.scheme[class_id].id: is_split}
    project.set_setting(OBJECT_CLASSES_KEY, choices)


def set_object_classes(project: Project, class_ids: Collection[int] | None) -> None:
    """Choose which of the current classes are split. None restores the automatic choice."""
    chosen_ids = {project.scheme[class_id].id for class_id in class_ids or ()}
    choices = {label_class.id: label_class.id in chosen_ids for label_class in project.scheme}
    project.set_setting(OBJECT_CLASSES_KEY, None if class_ids is None else choices)


def include_openings(snapshot: Snapshot) -> Snapshot:
    """Return a copy of `snapshot` in which all openings are split, whatever the user chose."""
    choices = {
        str(class_id): is_split or is_opening(snapshot.scheme[class_id].name)
        for class_id, is_split in get_class_choices(snapshot).items()
    }
    return replace(snapshot, settings={**snapshot.settings, OBJECT_CLASSES_KEY: choices})
