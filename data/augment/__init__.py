"""Random changes to training examples, made on the device."""
