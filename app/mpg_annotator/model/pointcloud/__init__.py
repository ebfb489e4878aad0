"""Point clouds indexed for display. Worker processes import this package, so it has no Qt."""
