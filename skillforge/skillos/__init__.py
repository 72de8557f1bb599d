"""SkillOS (arXiv 2605.06614): curation, streams of tasks, task groups and the judge. train_curator.py trains with them.

It may import the core. The core never imports it.
"""
