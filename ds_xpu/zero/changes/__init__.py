"""What a script may change after `initialize`: weights, gradients, what is frozen, the engine."""
