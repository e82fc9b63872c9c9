"""One module a verb.

Each has `OPTIONS`, the dataclasses that its flags fill, and `main`, which takes one of each. With
`TAKES = "keys"` it also gets the experiment's keys; with `"words"`, the arguments that are no flags.
"""

import kireji.api  # noqa: F401  It registers the built-in kinds, which a stored config names.
