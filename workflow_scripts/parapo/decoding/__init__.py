"""Engines, which generate and score token ids, and chat clients, which reply to text."""
