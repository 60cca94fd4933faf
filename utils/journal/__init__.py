"""The record of completed inputs, from which runs resume and tables are rebuilt."""
