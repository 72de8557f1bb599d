"""The agent: its prompts, the rollout that plays episodes, and the ways to reach a model.

It uses model/ and library/, and the Benchmark class. It knows no particular benchmark.
"""
