"""What `check` tries on a machine. It needs no data and no network."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "FAILED", "not run"]
    detail: str

    @classmethod
    def within(cls, check: str, error: float, limit: float) -> "Finding":
        return cls(check, "ok" if error <= limit else "FAILED", f"off by {error:.1e}, of {limit:.0e} allowed")
