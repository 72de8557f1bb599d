"""ALFWorld: household tasks in text, played from the official game files by our own simulator.

benchmark.py finds, downloads and lists the games. game.py reads one and plays it. The warm-up imitates expert.py, or
for a small model the experts of drills.py.
"""
