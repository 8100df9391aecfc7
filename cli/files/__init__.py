"""Array files: from the names that users give to sources and sinks."""
