"""The language model: tokens, samplers, packing and the learner. policy.py loads them.
machine.py, families.py and disk.py refuse what cannot work, before any weights load.

It imports only the records and flags at the top of skillforge/, and knows nothing of skills.
Importing tokens.py, meter.py or policy.py does not load torch, so that bad input is refused at once.
"""
