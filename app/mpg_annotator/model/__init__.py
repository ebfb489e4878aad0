"""The application's state and logic. It has no widgets, so a script can do all the window does."""
