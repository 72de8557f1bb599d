"""Search QA: answer a question after searching a corpus. Success is exact match, and the score is F1.

benchmark.py puts together one question's play (env.py), its scoring (answers.py) and the warm-up's expert (expert.py).
Passages (passages.py) are found by a local index (retrievers.py) or by a retrieval server (server.py).
It may import what skillforge.tasks allows, and no other benchmark.
"""
