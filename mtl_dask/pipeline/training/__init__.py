"""From a pipeline's files to a fitted model, at a cost that follows the new rows."""
