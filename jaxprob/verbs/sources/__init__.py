"""The verbs that judge, edit and order the sources that ICA finds."""
