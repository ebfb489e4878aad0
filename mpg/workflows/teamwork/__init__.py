"""Handing a project to a colleague, and merging their work back."""

from mpg.workflows.teamwork.merge import apply_merge, merge_project
from mpg.workflows.teamwork.pack import pack_project
from mpg.workflows.teamwork.plan import Conflict, MergePlan, plan_merge

__all__ = ["Conflict", "MergePlan", "apply_merge", "merge_project", "pack_project", "plan_merge"]
