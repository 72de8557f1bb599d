"""SESA (arXiv 2607.29468), for train_selfplay.py. Begin with posing.py."""
