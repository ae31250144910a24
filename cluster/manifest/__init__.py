"""Manifest files: change what they mean, and as little as possible of how they are written.

A YAML library's round trip re-indents, re-wraps and re-spells, so changes are spliced into the
original text instead, and the result is parsed again to prove that it means what was asked.
"""
