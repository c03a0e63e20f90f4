"""Running a program on devices: its inputs, its outputs and the processes that take part."""
