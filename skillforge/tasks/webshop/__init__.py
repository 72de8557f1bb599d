"""WebShop: find and buy the product that an instruction describes.

The rules are those of the original shop, oddities included, so that scores can be compared with published ones.
benchmark.py puts together goals.py, pages.py, score.py and expert.py. catalogue.py keeps and searches the products,
which products.py reads from the data files (sources.py). It may import what skillforge.tasks allows, and no other
benchmark.
"""
