"""Reusable widgets and painting functions for the panels, dialogs, tools and viewer."""
