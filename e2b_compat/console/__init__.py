"""The web console's server side. Its pages are built from the folder `console` of the source."""
