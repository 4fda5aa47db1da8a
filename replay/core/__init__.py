"""Rows, frames and priorities in memory."""
