"""Sources of examples, the sampler that batches them, and augmentation on the device."""

import common.moved  # noqa: F401  It answers for the paths that modules had in earlier releases.
