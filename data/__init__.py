"""Sources of examples, the sampler that batches them, and augmentation on the device."""
