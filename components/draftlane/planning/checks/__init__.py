"""The rules that hold whichever engine runs the models. A backend lists them among its own."""
