"""The client of envd. Root in a guest can replace envd, so nothing it sends is trusted."""
