"""Tasks that predict spans of a text: token classification and question answering."""
