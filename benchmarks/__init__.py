"""Measurements behind docs/performance.md. Run each with `python -m`, on an idle machine."""
