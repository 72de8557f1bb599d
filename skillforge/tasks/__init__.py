"""The benchmarks, one a file or folder. Read smithy.py first: it is the smallest, and the example to copy.

A benchmark never imports another, and loads its libraries only when it is asked for. What several need is a module
here: questions.py, question_files.py and index_cache.py. Of the rest of skillforge they may import only the errors,
the file helpers and the records (episodes, and `Skill` with `words`).
"""
