"""Matrix products, factorisations and sums that keep their digits in float32."""
