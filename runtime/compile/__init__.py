"""From a launch to a cached binary, and the choices that tuning found."""
