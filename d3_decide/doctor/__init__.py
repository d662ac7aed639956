"""What `d3 doctor` finds out. Only its child processes import anything but the standard library."""
