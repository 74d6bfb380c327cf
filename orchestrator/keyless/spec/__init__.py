"""What is asked for, as data: settings, plans, commands and errors."""
