"""Uses of private APIs, in one module for each library. tests/workers/compat fails when one changes."""
