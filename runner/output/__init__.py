"""The console, metrics files, TensorBoard, W&B and video."""
