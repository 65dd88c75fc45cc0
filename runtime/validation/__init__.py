"""Input validation: view order, grid structure and disparity range."""
