"""Controllers, which turn user commands into project changes and signal their state to widgets."""
