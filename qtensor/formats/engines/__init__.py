"""What serving engines expect of a model: its modules, their names, and how they are fused and sharded."""
