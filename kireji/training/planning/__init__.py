"""Settings that follow from the data, the device and the clock: fingerprint, then rules, then steps."""
