"""What makes a class or function configurable by gin."""
