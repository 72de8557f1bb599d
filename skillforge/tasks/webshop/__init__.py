"""WebShop: find and buy the product that an instruction describes.

The rules are those of the original shop, oddities included, so that scores can be compared with published ones.
products.py reads the data files, and catalogue.py caches and searches them. shop.py has the goals, the score and the
pages. benchmark.py divides the goals into splits, and has the expert.
"""
