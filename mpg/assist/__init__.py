"""Fast models that run after every click: the preview classifier and click suggestions."""
