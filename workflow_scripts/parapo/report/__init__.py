"""Aggregate item scores into tables with confidence intervals, figures and HTML reports."""
