"""Checks of new scan files and their classes. Worker processes import this package: no Qt."""
