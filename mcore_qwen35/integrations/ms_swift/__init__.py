"""The plugin has a folder to itself, because ms-swift puts a plugin's folder first on `sys.path`."""
