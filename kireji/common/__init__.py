"""What every layer needs: errors, messages, the cache and config serialisation."""
