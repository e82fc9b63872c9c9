"""Keeps users' text as text in the files we write."""

import re


def csv_text(text: str) -> str:
    """Escapes a CSV cell that a spreadsheet would run as a formula."""
    is_number = re.fullmatch(r"[+-]?\d*\.?\d+(e[+-]?\d+)?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text


def csv_cell(value: object) -> object:
    return csv_text(value) if isinstance(value, str) else f"{value:.7g}" if isinstance(value, float) else value
