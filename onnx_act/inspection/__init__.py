"""Ways to see what activations do: in a model, and as curves."""
