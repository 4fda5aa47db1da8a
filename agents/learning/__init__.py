"""The learner, its optimizers, and interventions on its state."""
