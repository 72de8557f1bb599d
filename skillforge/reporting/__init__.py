"""What report.py shows, its charts, its paired comparisons, and the closing tables of a recipe and an ablation.

It may import the core. The core never imports it.
"""
