"""The stored formats: their container, their schemas, and the upgrade of older versions."""
