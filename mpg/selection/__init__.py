"""The selection of objects from clicks on a rendered view, and the search for their repeats."""
