"""Image features: views of a scan are rendered, encoded by DINOv2 and lifted to its patches."""
