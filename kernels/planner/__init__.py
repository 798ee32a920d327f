"""What will run: a pure function of the call and the machine."""
