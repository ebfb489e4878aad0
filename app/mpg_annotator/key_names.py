"""The names of keys as the user's keyboard shows them."""

from PySide6.QtGui import QKeySequence


def format_shortcut(shortcut: str) -> str:
    """Return a portable shortcut such as "Ctrl+Z" in the system's notation: "⌘Z" on macOS."""
    return QKeySequence(shortcut).toString(QKeySequence.SequenceFormat.NativeText)


def format_modifier(modifier: str) -> str:
    """Name a modifier key. Qt's "Ctrl" is the Command key on macOS."""
    return format_shortcut(f"{modifier}+A").removesuffix("A").removesuffix("+")


def format_drag(modifier: str) -> str:
    """Name a drag with a modifier held."""
    return f"{format_modifier(modifier)}-drag"
