"""The CPU side of rendering: level-of-detail sampling, colouring, picking and camera placement."""
