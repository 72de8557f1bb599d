"""Search QA: answer a question after searching a corpus. Success is exact match, and the score is F1.

retrievers.py finds passages, env.py plays one question, and benchmark.py puts them together.
"""
