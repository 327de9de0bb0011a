"""The scripts before and after the network, in an export that takes raw input.

A copy goes into each such step, so they import only one another and `decoding/audio.py`. They run
under the server's NumPy 1, with no torch and no transformers.
"""
