"""The virtual machine monitors, behind one interface."""
