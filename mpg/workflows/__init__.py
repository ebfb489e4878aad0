"""The workflows that the window, the command line and scripts share."""
