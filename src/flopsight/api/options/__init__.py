"""The options of the commands, each declared once for both Python and the command line.

A function in `api` annotates a keyword with an `Option`. From that come the keyword's type, its
entry in the function's docstring, and the flag of the same name with its help. `shared` has the
options that several commands take.
"""
