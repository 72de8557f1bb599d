"""The benchmarks, each a file or a folder, with its seed skills beside it.

Read smithy.py first: it is the smallest, and the example to copy. A benchmark never imports another, and is itself
imported only when it is asked for. What several of them need is a module of this folder.
"""
