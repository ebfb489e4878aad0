"""The docked panels and toolbars. They display the model and forward input to it."""
