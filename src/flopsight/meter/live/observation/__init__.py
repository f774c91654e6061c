"""Recording the matmuls that a call really runs.

`sampling` chooses the calls, and `observer` gives each operator to the call that ran it. `matmuls`
reads an operator's sizes, and `attention_reader` its mask. Kernels that bypass PyTorch's dispatcher
are added by `library_kernels`, or else priced by a rule or named as a gap by `hidden_kernels`.
"""
