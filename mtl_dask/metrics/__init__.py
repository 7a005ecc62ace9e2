"""How well models predict, overall and per task, from one pass over the rows."""
