"""The immutable view state: camera, display settings and colour maps."""
