"""SkillOS (arXiv 2605.06614), for train_curator.py and `evaluate.py --memory`. Begin with streams.py."""
