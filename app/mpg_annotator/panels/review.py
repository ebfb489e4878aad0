"""The panel of suggested and suspect clicks, and the card that asks for one point's class."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from mpg.workflows.events import SuspectClick
from mpg_annotator.interfaces import PanelHost
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.widgets import controls

MAX_NAME_PIXELS = 120


class ReviewPanel(QWidget):
    """Starts click suggestions, and lists the clicks that the other clicks contradict."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        self._project, self._review = host.workspace.project, host.workspace.review
        self._description_label = controls.create_label(style="muted", wrap=True)
        self._heading_label = controls.create_label(style="heading")
        self._heading_label.setContentsMargins(0, 12, 0, 0)
        self.suspect_list = controls.ItemListView(self._describe_suspect_click)
        self.suspect_list.clicked.connect(
            lambda index: self._review.show_suspect_click(self.suspect_list.items[index.row()])
        )
        controls.create_column(
            self,
            controls.create_label("Suggested clicks", "heading"),
            controls.create_label(
                "Space goes to the point whose label is most informative. Press a class's "
                "key to answer, or Space again to skip.",
                "muted",
                wrap=True,
            ),
            controls.create_button("Show me the next", self._review.show_next_suggestion),
            self._heading_label,
            self._description_label,
            self.suspect_list,
        )
        self._review.changed.connect(self._update_widgets)
        host.workspace.session.scans_changed.connect(self._update_widgets)
        self._update_widgets()

    def _describe_suspect_click(self, click: SuspectClick) -> controls.ListItem:
        """Return the list item that names the clicked class, the predicted class and the scan."""
        clicked_class = self._project.scheme[click.class_id]
        predicted_class = self._project.scheme[click.predicted_class_id]
        scan_name = self._project.scans[click.scan_id].name
        return controls.ListItem(
            f"{clicked_class.name}, or {predicted_class.name}?",
            scan_name,
            controls.create_swatch(clicked_class.colour),
        )

    def _update_widgets(self) -> None:
        """Update the list of suspect clicks and its heading."""
        clicks = self._review.suspect_clicks
        self.suspect_list.set_items(clicks)
        self._heading_label.setText(
            f"Suspect clicks ({len(clicks)})" if clicks else "Suspect clicks"
        )
        self._description_label.setText(
            "Your other clicks contradict these. Click one to review it."
            if clicks
            else "None. A click that the others contradict is listed here."
        )


class QuestionCard(controls.Card):
    """Offers the two most probable classes for a suggested point or a suspect click."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._review = workspace, workspace.review
        self.title_label = controls.create_label(style="heading")
        self.answer_buttons = [
            controls.create_button("", partial(self._answer_question, rank)) for rank in (0, 1)
        ]
        self._skip_button = controls.create_button(
            "Skip (Space)", self._review.show_next_suggestion
        )
        close_button = controls.create_button("Leave (Esc)", self._review.close_question)
        controls.create_column(
            self,
            controls.create_row(
                self.title_label, *self.answer_buttons, self._skip_button, close_button
            ),
            margin=7,
        )
        self._review.changed.connect(self._update_widgets)
        self._update_widgets()

    def _answer_question(self, rank: int) -> None:
        """Answer the open question with its candidate class at index `rank`."""
        if question := self._review.question:
            self._review.answer_question(question.candidate_class_ids[rank])

    def _update_widgets(self) -> None:
        """Show the open question's candidates, or hide the card for no question or an audit's."""
        question, scheme = self._review.question, self._workspace.project.scheme
        self.setVisible(question is not None and question.audit_index is None)
        if question is None:
            return
        title = (
            "The model disagrees. What is this?" if question.is_disagreement else "What is this?"
        )
        self.title_label.setText(
            " Is your click right? " if question.is_suspect_click else f" {title} "
        )
        self._skip_button.setVisible(not (question.is_suspect_click or question.is_standalone))
        for rank, button in enumerate(self.answer_buttons):
            button.setVisible(rank < len(question.candidate_class_ids))
        for button, class_id in zip(self.answer_buttons, question.candidate_class_ids):
            candidate = scheme[class_id]
            keys = [candidate.key, "Enter" if button is self.answer_buttons[0] else ""]
            name = self.fontMetrics().elidedText(
                candidate.name, Qt.TextElideMode.ElideRight, MAX_NAME_PIXELS
            )
            key_text = f" ({', '.join(filter(None, keys))})" if any(keys) else ""
            button.setText(controls.escape_mnemonics(name + key_text))
            button.setIcon(controls.create_swatch(candidate.colour))
