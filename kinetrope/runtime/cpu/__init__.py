"""Running kernels on a CPU, compiled by Numba, which is optional and slow to import.

A kernel takes a range of rows and the call's arguments. `vectors` has what it computes with, and `launch` compiles
it and shares its rows among torch's threads.
"""
