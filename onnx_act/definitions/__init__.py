"""What each activation is: the catalogue, the graphs, and their reading into formulas and gradients."""
