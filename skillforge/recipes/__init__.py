"""The recipes as records (catalogue.py), and the code that runs their stages as commands (start at runner.py).

It may import the core's errors and the closing table. It imports no script and no torch, and the core never imports it.
"""
