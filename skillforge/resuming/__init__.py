"""What run_folder.py needs to resume safely: a lock, fingerprints of the inputs and the code, and a run's last words.

No training step calls into it. It may import the library, the flags and the files.
"""
