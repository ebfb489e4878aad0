"""Clicks and class lists, read as spreadsheets and CloudCompare write them."""

from mpg.tables.classes import ClassRow, read_classes, write_classes
from mpg.tables.clicks import ClickRow, read_clicks
from mpg.tables.csv_dialects import write_csv

__all__ = ["ClassRow", "ClickRow", "read_classes", "read_clicks", "write_classes", "write_csv"]
