"""A script as it is: run until it calls its step, whose trace and arguments are then taken."""
