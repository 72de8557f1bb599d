"""The recipes as records (catalogue.py), their stages and flags (plans.py), and what runs them (runner.py)."""
