"""A front: `EngineApi` on top of the database and the nodes. It keeps no state of its own."""
