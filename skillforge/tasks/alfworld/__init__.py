"""ALFWorld: household tasks in text, played from the official game files by our own simulator.

benchmark.py lists the games, which folders.py finds and archive.py downloads. problem.py reads one, and game.py plays
it. The warm-up imitates expert.py on the games, or sweeper.py on the variations that drills.py makes of them.
It may import what skillforge.tasks allows, and no other benchmark.
"""
