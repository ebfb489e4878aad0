"""Word wrap for one column of a tree view, which Qt would otherwise limit to one line."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QSize
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem, QTreeView

HORIZONTAL_PADDING = 4  # pixels that window.qss adds to an item, after its text is measured


class WrappingDelegate(QStyledItemDelegate):
    """Makes each row of `tree` as tall as its wrapped text. Set it as one column's delegate."""

    def __init__(self, tree: QTreeView) -> None:
        super().__init__(tree)
        self._tree = tree
        tree.setWordWrap(True)
        tree.header().sectionResized.connect(tree.scheduleDelayedItemsLayout)

    def sizeHint(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> QSize:
        """Return the item's size at its column's width, which Qt omits from `option`."""
        option = QStyleOptionViewItem(option)
        width = self._tree.columnWidth(index.column()) - HORIZONTAL_PADDING
        option.rect = QRect(0, 0, width, self._tree.height())
        return super().sizeHint(option, index)
