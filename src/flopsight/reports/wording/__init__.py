"""The words for each result, which text, Markdown and HTML then lay out."""
