"""The HTTP APIs that agents call. Each translates its requests for one `Recorder`."""
