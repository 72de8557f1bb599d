"""Writing other people's formats: Agent Skills, and the SkillFurnace data set. exports.py is `forge.py export`.

It may import the core. The core never imports it, and reads skills files in library/.
"""
