"""Settings, and the plug-ins and objects that they name."""
