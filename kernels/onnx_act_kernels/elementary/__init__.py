"""exp, log, sin and the other elementary functions, in plain arithmetic that is vector code on every target.

Nothing here imports TVM: the functions only use the operators of the `Vector` or `Expression` that they are given.
Each keeps its bound with and without a fused multiply-add.
"""
