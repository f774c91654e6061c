"""The results of commands, and how they are shown.

`wording` turns a result into a `Document`, which `text`, `markdown` and `html` each lay out. JSON
comes straight from the result's fields.
"""
