"""What a pipeline file says, and its settings in the forms that other layers take."""
