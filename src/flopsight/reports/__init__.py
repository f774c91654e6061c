"""What commands return, and its forms: text, Markdown, JSON and HTML."""
