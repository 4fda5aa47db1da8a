"""The stores that keep steps and give them back as windows."""
