"""The daemon inside each guest. The host imports only `envd.wire` and `envd.framing`."""
