"""Comparisons of runs, and the HTML report. Both are made from storage alone."""
