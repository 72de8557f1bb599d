"""Skills: their record, the store and its retrieval, their lift, and what the teacher is asked.

It imports only the records and flags at the top of skillforge/. It knows no model, agent or benchmark.
"""
