"""The manual's shortcuts and menu items match the window's."""

import re
from pathlib import Path

from PySide6.QtGui import QAction, QKeySequence, QShortcut

ROOT = Path(__file__).parents[2]
NAMED_KEYS = "Space|Enter|Return|Esc|Home|End|Del|Tab"
KEY_PATTERN = rf"`((?:Ctrl\+|Shift\+|Alt\+)+\w+|[A-Z0-9\[\]]|F\d+|{NAMED_KEYS}|Pg\w+)`"


def read_pages(*pages):
    return " ".join(" ".join((ROOT / page).read_text("utf-8").split()) for page in pages)


def find_documented_keys(*pages):
    return {QKeySequence(key).toString() for key in re.findall(KEY_PATTERN, read_pages(*pages))}


def test_manual_matches_the_shortcuts_and_menu_items(user, walls):
    user.open_paths(walls.path)
    actions = [action for action in user.window.findChildren(QAction) if action.shortcuts()]
    bound_keys = {key.toString() for action in actions for key in action.shortcuts()}
    bound_keys |= {shortcut.key().toString() for shortcut in user.window.findChildren(QShortcut)}
    pages = ("README.md", "docs/tutorial.md", "docs/window.md", "docs/confidence.md")
    assert find_documented_keys(*pages) <= bound_keys
    assert {action.shortcut().toString() for action in actions} <= find_documented_keys(
        "docs/window.md"
    )

    menus = {menu.title(): menu for menu in user.window.action_registry.qt_menus}
    for menu, following_text in re.findall(r"([A-Z]\w+) > (?=(.{1,60}))", read_pages(*pages)):
        items = menus[menu].actions()
        titles = tuple(item.text().removesuffix("…") for item in items if item.text())
        assert following_text.startswith(titles), f"{menu} > {following_text}"


def test_class_key_in_the_empty_name_field_selects_the_class(user, walls):
    user.open_paths(walls.path)
    user.add_class("wall")
    user.add_class("2nd floor")
    user.press_keys("1")
    user.click_pixels(user.project_position(4, 0, 2.5))
    assert [label_class.name for label_class in user.project.scheme] == ["wall", "2nd floor"]
    assert user.get_labels().max() == user.project.scheme.find("wall").id
    assert not user.window.panels["Classes"].name_edit.text()
