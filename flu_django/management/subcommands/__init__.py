"""One module for each subcommand of `manage.py flu`, named as it is typed, with a class `Command`."""
