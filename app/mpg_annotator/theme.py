"""The window's colours and icons, dark and light."""

from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template

import qtawesome
from PySide6.QtGui import QColor, QIcon, QPalette
from PySide6.QtWidgets import QApplication


@dataclass(frozen=True)
class Theme:
    """Holds one "#RRGGBB" colour per role. window.qss refers to the roles as `$name`."""

    window: str
    panel: str
    input: str  # the background of text fields
    raised: str  # hovered buttons, tooltips and slider grooves
    border: str
    text: str
    muted: str  # secondary text
    disabled: str
    accent: str
    on_accent: str  # text on `accent`
    selection: str  # the background of selected items
    warning: str
    success: str
    viewport: str  # the background of the 3D view


THEMES = {
    "dark": Theme(
        window="#1B1D22",
        panel="#23262C",
        input="#1B1D22",
        raised="#32363F",
        border="#363A44",
        text="#E6E8EC",
        muted="#A0A6B1",
        disabled="#656B77",
        accent="#5AA2FF",
        on_accent="#0B1524",
        selection="#2B4263",
        warning="#F2B04E",
        success="#5CC98F",
        viewport="#2A2F39",
    ),
    "light": Theme(
        window="#ECEEF1",
        panel="#F8F9FA",
        input="#FFFFFF",
        raised="#E0E3E8",
        border="#CFD3DA",
        text="#1D2127",
        muted="#5A616C",
        disabled="#9CA2AC",
        accent="#1F66D0",
        on_accent="#FFFFFF",
        selection="#D3E3FB",
        warning="#A85E00",
        success="#1E8452",
        viewport="#C9CFD8",
    ),
}

# One QColor per role, mutated in place so that existing icons follow a theme change.
_colours = {role: QColor(value) for role, value in asdict(THEMES["dark"]).items()}


def get_colour(role: str, alpha: int = 255) -> QColor:
    """Return a copy of the current theme's colour for `role`, with `alpha` from 0 to 255."""
    colour = QColor(_colours[role])
    colour.setAlpha(alpha)
    return colour


@cache
def get_icon(name: str, role: str = "text") -> QIcon:
    """Return the Material Design icon called `name`, in the theme's colour for `role`."""
    return qtawesome.icon(f"mdi6.{name}", color=_colours[role], color_disabled=_colours["disabled"])


def apply_theme(name: str) -> None:
    """Apply the palette, style sheet and icon colours of `THEMES[name]` to the application."""
    theme, application = asdict(THEMES[name]), QApplication.instance()
    assert isinstance(application, QApplication)
    get_icon.cache_clear()
    for role, value in theme.items():
        _colours[role].setRgba(QColor(value).rgba())
    palette, roles = QPalette(get_colour("raised"), get_colour("panel")), QPalette.ColorRole
    palette_roles = {
        "input": (roles.Base,),
        "text": (roles.Text, roles.WindowText, roles.ButtonText),
        "muted": (roles.PlaceholderText,),
        "accent": (roles.Highlight, roles.Accent, roles.Link),
        "on_accent": (roles.HighlightedText,),
    }
    for role, qt_roles in palette_roles.items():
        for qt_role in qt_roles:
            palette.setColor(qt_role, get_colour(role))
    for qt_role in (roles.Text, roles.WindowText, roles.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, qt_role, get_colour("disabled"))
    resources = files("mpg_resources")
    style_sheet = Template(resources.joinpath("window.qss").read_text("utf-8"))
    application.setPalette(palette)
    application.setStyleSheet(style_sheet.substitute(theme, icons=Path(str(resources)).as_posix()))
