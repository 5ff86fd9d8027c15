"""The actor that pairs the ranks' `report()` calls and commits their checkpoints."""
