"""Formatting an evaluation as a text table."""

from mpg.workflows.evaluate.metrics import Evaluation, Score


def format_evaluation(result: Evaluation) -> str:
    """Return the IoU table, the filter scores and the learning curve as lines of text."""
    heading = "clicked scans" if result.clicks else "scored scans"
    columns = {heading: result} | ({"test scans": result.test} if result.test else {})
    rows = [
        ("", *columns),
        *(
            (f"IoU of class {code}", *(_format_iou(score, code) for score in columns.values()))
            for code in result.iou
        ),
        ("mIoU", *(f"{score.miou:.1f}" for score in columns.values())),
        ("accuracy", *(f"{score.accuracy:.1f}" for score in columns.values())),
    ]
    inputs = f"{result.clicks} clicks ({result.strategy})"
    if count := result.finished_scan_count:
        inputs += f" and {count} finished scan{'s' * (count > 1)}"
    lines = [f"{inputs}, effort {result.effort}, in percent"]
    lines += [f"{title:16}" + "".join(f"{cell:>15}" for cell in cells) for title, *cells in rows]
    for name, filter_score in result.filters.items():
        line = f"{name.upper()} keeps {filter_score.retention:.1f}% of the points"
        if filter_score.accuracy is not None:
            line += f", and {filter_score.accuracy:.1f}% of those are correct"
        lines.append(f"{line}.")
    curve = ", ".join(f"{miou:.1f} at {clicks}" for clicks, miou in result.curve)
    return "\n".join([*lines, f"The preview's mIoU by clicks: {curve}"])


def _format_iou(score: Score, code: int) -> str:
    """Format the IoU of the class `code`, or return "absent" if it has no true points."""
    return f"{score.iou[code]:.1f}" if code in score.iou else "absent"
