"""What is made from finished runs: the report, paired comparisons, and exports.

report.py finds its runs with reading.py, and fills report.html by way of page.py and figures.py. comparisons.py pools
seeds and pairs evaluations, and tables.py writes an ablation's table. export.py is `forge.py export`, and furnace.py
the paper's data set.
"""
