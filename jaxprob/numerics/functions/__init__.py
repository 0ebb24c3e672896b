"""Special functions and logarithms, arranged to stay accurate in float32."""
