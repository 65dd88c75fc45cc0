"""Runs PTX on the CPU, one instruction at a time for the 32 threads of a warp.

`parser.py` parses the text. `instructions.py` generates a small C function for each opcode, using the headers.
`kernel.py` encodes a kernel as a list of those functions with their registers, and `scheduler.c` interprets it.
Only opcodes are compiled, so a new kernel needs no compilation.
"""
