"""Full-resolution selection of points for the brush, lasso, rectangle and fill tools."""
