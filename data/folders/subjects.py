"""Finds the subject of each example, such as a patient, in its header or in its name."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.readers import Survey

_PEOPLE = "patient|subject|participant|person|volunteer|donor|subj|sub|pat|pt|mouse|rat|animal"
_SAMPLES = "case|specimen|study|slide|video|vid"
_NAMED = (
    r"(?<![a-z])tcga[_-][a-z\d]{2}[_-][a-z\d]{4}",
    r"(?<![a-z])sub-[a-z\d]+",  # BIDS.
    rf"(?<![a-z])(?:{_PEOPLE})(?:[ _-]?id)?[ _-]?\d+",
    rf"(?<![a-z])(?:{_SAMPLES})(?:[ _-]?id)?[ _-]?\d+",
    r"([^/]+)_(?:jpe?g|png|bmp|tiff?|webp)\.rf\.",  # Roboflow's augmented copies of one photo.
)
"""Patterns that surely name a subject, the widest kind first: a patient may have several slides."""
_AUGMENTED = r"^(.+?)(?:[ _-](?:[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|aug(?:mented)?)[ _-]?\d*)*\.[^./]+$"
"""The photo that `1_flipped.png` and `1_aug3.png` were made from."""
_NUMBERED = (
    r"([^/]*\d[^\W_]*)[ ._-]+[a-z]*[ ._-]?\d+\.[^/]*$",  # A12_003.png
    r"([^/]*\d[^/]*)/[a-z]*[ ._-]?\d+\.[^/]*$",  # A12/003.png
)
"""Patterns of a numbered prefix that several files share, which may be a subject."""
_NO_SUBJECT = re.compile(
    r"(?<!\d)(19|20)\d\d[ ._-]?(\d\d[ ._-]?\d\d|$)|^(tile|patch|chip|crop|row|[rxy])?[ ._-]?\d$|^tile"
    r"|^(site|cent(er|re)|hospital|batch|part|fold|set|subset|chunk|shard|images?)[ ._-]?\d+$"
)
"""Dates and years, as cameras name their files, the rows of a grid of tiles, and the parts of a dataset."""


def matched(pattern: str, name: str) -> str | None:
    """Returns what a regular expression, or its first group, matches in a name."""
    match = re.search(pattern, name, re.IGNORECASE)
    return files.folded(match[min(match.re.groups, 1)] or "") if match else None


def find(surveys: Sequence[Survey], will_carve: bool) -> list[str] | None:
    """Returns each example's subject, or None if no two share one.

    Names that may or may not show a subject are refused, if a split is to be carved or if most lie in several.
    """
    entries = [survey.entry for survey in surveys]
    readings = _readings(surveys)
    for_each = list(zip(*readings.values(), (entry.key for entry in entries), strict=True))
    subjects = [next(filter(None, found)) for found in for_each]
    if len(set(subjects)) < len(subjects):
        origin, found = next(iter(readings.items()))
        log.info("Subjects:   by %s, such as %s; --data.find_subjects=false takes each file alone", origin, max(found))
        return subjects
    originals = [matched(_AUGMENTED, entry.name) or entry.key for entry in entries]
    if len(set(originals)) < len({entry.key for entry in entries}):
        log.info("Subjects:   augmented files stay with their originals; --data.find_subjects=false takes each alone")
        return originals
    labels = {files.folded(entry.label) for entry in entries}
    is_known = readings or len({survey.subject for survey in surveys} - {""}) > 1
    for pattern in _NUMBERED if not is_known else ():
        found = [matched(pattern, entry.name) or "" for entry in entries]
        is_class = len(labels) > 1 and len(set(found)) <= len(labels)
        sides = Counter(prefix for prefix, _ in set(zip(found, (entry.split for entry in entries), strict=True)))
        matters = will_carve or sum(count > 1 for count in sides.values()) > max(len(sides) / 2, 2)
        is_unclear = all(found) and 2 < len(sides) <= 0.8 * len(found) and not _NO_SUBJECT.search(found[0])
        if matters and is_unclear and not is_class:
            shared = Counter(found).most_common(1)[0][0]
            first, second, *_ = (entry.name for entry, prefix in zip(entries, found, strict=True) if prefix == shared)
            raise UserError(
                f"{first} and {second} share {shared!r}, and the names do not show whether that is a patient, a slide "
                "or a scene. If it is, its files must stay in one split, or the scores will be too good. Add one of:\n"
                f"  --data.group_pattern={shlex.quote(pattern)}\n  --data.find_subjects=false"
            )
    return None


def _readings(surveys: Sequence[Survey]) -> dict[str, list[str]]:
    """Lists each way in which the examples name several subjects, with every example's subject or a blank."""
    in_headers = [files.folded(survey.subject) for survey in surveys]
    named = [subject for subject in in_headers if subject]
    # Anonymisers give every file one id, or each its own. Neither says anything.
    readings = {"their headers' PatientID": in_headers} if 1 < len(set(named)) < len(named) else {}
    for pattern in _NAMED:
        found = [matched(pattern, survey.entry.name) or "" for survey in surveys]
        # Where the classes are people, as in face recognition, each of them belongs in every split.
        are_classes = found == [matched(pattern, survey.entry.label) or "" for survey in surveys]
        if len(set(found) - {""}) > 1 and not are_classes:
            readings[f"the pattern {_shown(pattern, found)}"] = found
    return readings


def _shown(pattern: str, found: Sequence[str]) -> str:
    """Returns the pattern in its shortest form that fits these subjects."""
    forms = {re.sub(r"\d+$", r"\\d+", subject) for subject in found if subject}
    return forms.pop() if len(forms) == 1 else pattern
