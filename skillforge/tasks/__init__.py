"""The benchmarks, one a file or folder. Read smithy.py first: it is the smallest, and the example to copy.

A benchmark never imports another, and loads its libraries only when it is asked for. What several need is a module
here: tables.py reads rows, questions.py makes questions of them, equality.py judges replies, and index_cache.py keeps
search indexes. Of the rest of skillforge they may import only the file and text helpers and the records.
"""
