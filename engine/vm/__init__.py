"""Virtual machines: starting, saving and removing them, and the images that they boot."""
