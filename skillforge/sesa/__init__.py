"""SESA (arXiv 2607.29468): posing questions, the solver's cards, and the almanac. train_selfplay.py trains with them.

It may import the core, and SkillOS's judge. The core never imports it.
"""
