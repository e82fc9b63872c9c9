"""Keeps users' text as text in the files we write."""

import re


def csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[+-]?\d*\.?\d+(e[+-]?\d+)?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text
