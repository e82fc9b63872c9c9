"""A summary's scores, as the terminal shows them."""

from tabulate import tabulate

from kireji.training.workdir.history import Row


def score_table(summary: Row, title: str = "") -> str:
    """Formats a summary with a column for each split, and then one for its intervals."""
    splits = [key.removesuffix("/examples") for key in summary if key.count("/") == 1 and key.endswith("/examples")]
    names = [key.partition("/")[2] for key in summary if key.startswith(f"{splits[0]}/")]
    columns = {title: names} | {split: [_cell(summary.get(f"{split}/{name}")) for name in names] for split in splits}
    spans = {key: " to ".join(map(_cell, ends)) for key, ends in summary.get("intervals", {}).items()}
    intervals = spans | summary.get("no_interval", {})
    for split in splits if intervals else ():
        columns[f"95% on {split}"] = [intervals.get(f"{split}/{name}", "") for name in names]
    return tabulate(columns, "keys", disable_numparse=True, colalign=["left"] + ["right"] * (len(columns) - 1))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
