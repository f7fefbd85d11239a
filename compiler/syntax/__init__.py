"""The textual form of the IR: the parser and the printer."""
