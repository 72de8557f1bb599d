"""What report.py shows, its charts, and a recipe's closing table.

It may import the core and formats/. The core never imports it.
"""
